"""Devices, the buffers on them, and loaded modules."""
