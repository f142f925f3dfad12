"""What prepare.py is made of: a reader for each public data set, question writing, and the mix."""
