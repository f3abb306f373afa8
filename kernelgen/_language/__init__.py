"""What a user writes: `tensor` says what to compute, and `schedule` says how."""
