"""MLIR to stages and binaries: one folder for each toolchain, and the cache that they share."""
