"""A graph to a plan of segments, a plan to an executable on a device, and that to results."""
