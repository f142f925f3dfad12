"""What every command needs: errors, files, images, ranks, and reading a file of examples."""
