"""Targets: what to generate code for, and dispatch on it."""
