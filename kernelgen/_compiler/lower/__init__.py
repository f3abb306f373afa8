"""From a schedule to a loop program, for no target in particular."""
