"""Repairs to the SPIR-V that IREE generates, made on the IR's objects."""
