"""Scientific programs in plain NumPy, as their users write them. NumPy and kernelgen run these very functions."""
