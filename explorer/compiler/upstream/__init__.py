"""Upstream MLIR: the textbook route to the LLVM dialect, which its JIT runs."""
