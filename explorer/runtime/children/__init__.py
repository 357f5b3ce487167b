"""Modules that run in a child process: the JIT's, and IREE's when the IR is hand-written."""
