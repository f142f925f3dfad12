"""What several commands share: errors, files, images, examples, the machine, and our variants of the method."""
