"""What runs a program: the CUDA driver, the simulator, or a recorder."""
