"""Copied into every finished run, where transformers finds it. It imports nothing else of ours."""
