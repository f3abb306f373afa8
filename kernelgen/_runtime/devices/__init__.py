"""Devices and their arrays, and what a back end provides for them."""
