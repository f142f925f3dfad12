"""Plumbing that knows nothing of the paper: errors, files, records, the hub, the machine and worker processes."""
