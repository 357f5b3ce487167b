"""What the compiler made of a graph: links, kernels, cost, time, error and differences."""
