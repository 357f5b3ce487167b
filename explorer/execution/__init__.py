"""Plans a graph as segments, loads the plan on a device, and runs it."""
