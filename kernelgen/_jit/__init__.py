"""`jit`: Python functions of tensors, called with arrays."""
