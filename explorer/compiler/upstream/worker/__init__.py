"""All that we do with upstream MLIR's Python bindings, whose passes and JIT code can crash.

A `Worker` serves the functions of these files in a child process. They import nothing from
explorer, or it would wait for PyTorch to load.
"""
