"""What people run to look at kernels: the command line, and `kg.explain`."""
