"""Turns kernel IR into an IREE executable, for a CPU or a GPU."""
