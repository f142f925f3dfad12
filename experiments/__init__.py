"""What ablate.py and bench.py are made of, the oracle, and two steps of the starter model's recipe."""
