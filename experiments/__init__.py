"""What ablate.py and bench.py are made of, and the oracle."""
