"""Passes that make a fitted program fast: flat buffers, interiors without guards, and vectors."""
