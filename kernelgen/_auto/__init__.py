"""Schedules that are chosen from the structure of a definition. `driver.py` lists the steps."""
