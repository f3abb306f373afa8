"""From a loop program to one that a target's dialect can spell."""
