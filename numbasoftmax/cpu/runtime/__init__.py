"""What runs a plan: the frame and the threads."""
