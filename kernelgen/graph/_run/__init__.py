"""Built models, and their runs."""
