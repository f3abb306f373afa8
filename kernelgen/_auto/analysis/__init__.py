"""What the rules see of a definition."""
