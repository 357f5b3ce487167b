"""PyTorch ops to a graph: the lazy tensor, its views and writes, and `trace`."""
