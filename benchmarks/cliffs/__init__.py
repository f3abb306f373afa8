"""Hunts for cliffs: programs that automatic schedules serve far worse than their neighbours."""
