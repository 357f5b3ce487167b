"""Schedules: in which order the loops of an op run. They never change what it computes."""
