"""What users hold: a Computation is lowered for a target, and a Lowered is loaded as a Program."""
