"""A graph to MLIR: decompositions, corrections, kernels, and the torch dialect."""
