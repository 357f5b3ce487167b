"""Applies schedules to a module at the linalg stage."""
