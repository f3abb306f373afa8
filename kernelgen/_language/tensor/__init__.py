"""The tensor core: what a user writes to say what to compute."""
