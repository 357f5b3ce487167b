"""Our own kernels for the CPU, in MLIR's vector dialect. Graph passes put them in ops' places."""
