"""The passes that give ops to the kernels in `kernels/`, and that choose their tiles."""
