"""What makes the checkout into the installed package and its command."""
