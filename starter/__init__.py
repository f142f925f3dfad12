"""The small trained model that infer.py uses on a fresh clone, in model/, and the two steps that only its recipe needs."""
