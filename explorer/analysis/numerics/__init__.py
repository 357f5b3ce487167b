"""How far a program's results are from the model's, and where they part."""
