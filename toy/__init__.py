"""The toy task: drawn scenes, and a tiny backbone to learn them."""
