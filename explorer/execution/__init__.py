"""A graph to segments, and segments to results: tiers, guards and host ops."""
