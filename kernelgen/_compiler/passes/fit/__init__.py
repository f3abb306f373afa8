"""Passes that fit a program to a target's threads, memories and limits. The simulator runs what they give."""
