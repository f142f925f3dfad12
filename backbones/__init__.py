"""All that knows the insides of Hugging Face's models."""
