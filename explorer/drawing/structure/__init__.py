"""What a figure shows: a graph becomes a diagram."""
