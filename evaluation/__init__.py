"""What eval.py is made of: benchmarks, answering them, reading the replies, figures and pictures."""
