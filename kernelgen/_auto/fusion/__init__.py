"""Which stages are stored, and which of those share a kernel."""
