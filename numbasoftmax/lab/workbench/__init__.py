"""What `numbasoftmax.lab` offers in a notebook."""
