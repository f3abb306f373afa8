"""Other libraries' arrays. One on the host is seen as NumPy's, and one on a device as a `View`."""
