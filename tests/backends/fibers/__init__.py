"""Runs GPU source on the host, for the doubles of CUDA, ROCm and Metal. docs/testing.md describes it."""
