"""Modules and their calls: checks, sizes and launches."""
