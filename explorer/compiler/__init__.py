"""MLIR to binaries: the compiler process and the cache."""
