"""Our additions to the method. Neither is in the paper, and neither is on by default."""
