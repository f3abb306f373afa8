"""The loop IR: expressions, statements and programs. It knows nothing of tensors or schedules."""
