"""Passes that leave only what a dialect can spell."""
