"""A graph to a figure."""
