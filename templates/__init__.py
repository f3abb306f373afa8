"""Jinja2 templates: `dialects` spell kernels, and the other folders hold what surrounds them."""
