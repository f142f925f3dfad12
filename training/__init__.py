"""What train.py's loop stands on: start-up, batches, checkpoints, the log and ZeRO-3."""
