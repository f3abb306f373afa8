"""The rules for loops and branches, on every kind of device."""
