"""The kernels that a program launches: what was fused, what it costs, what lies between."""
