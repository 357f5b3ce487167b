"""The objects that users hold: Computation and Program."""
