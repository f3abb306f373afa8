"""Typed graphs of operators."""
