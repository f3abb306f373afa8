"""Differentiates definitions in reverse mode. `reverse.py` walks the stages, and each read becomes a `Term`."""
