"""Rewrites of a graph. `transform.py` gives them their public names."""
