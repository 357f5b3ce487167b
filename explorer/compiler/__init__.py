"""MLIR to binaries: targets, the compiler process and the cache."""
