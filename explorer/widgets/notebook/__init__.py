"""Life in a Jupyter kernel: background jobs, running cells, variables and memory."""
