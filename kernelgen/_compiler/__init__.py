"""From a schedule to a module: `lower`, the target's `passes`, then `emit`. `build.py` runs them in turn."""
