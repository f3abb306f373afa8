"""Hands parts of a model to vendors' libraries."""
