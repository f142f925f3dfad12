"""The file of examples: its format, its images and its words, and which of its photos are the same."""
