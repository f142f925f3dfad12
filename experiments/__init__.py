"""What ablate.py, bench.py and the demo are made of, and three steps of the starter model's recipe."""
