"""Schedules: how a definition is computed."""
