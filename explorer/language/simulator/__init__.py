"""Interprets kernel IR with NumPy, and finds what a device would let pass."""
