"""Graph passes: each makes a new graph, whose ops carry the handles of those that they replace."""
