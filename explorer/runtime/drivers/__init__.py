"""Sessions with IREE's drivers, in this process or a child, and the checks that they work."""
