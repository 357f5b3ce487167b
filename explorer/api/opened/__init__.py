"""MLIR that others wrote: opened as a stage, then lowered, run and saved."""
