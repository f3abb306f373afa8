"""Prints a finished program by calling the macros of a dialect."""
