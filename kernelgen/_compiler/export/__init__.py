"""Libraries that run in another process, from Python or from plain C."""
