"""From a graph to an outline: vertices, nested in groups, with repeated blocks folded."""
