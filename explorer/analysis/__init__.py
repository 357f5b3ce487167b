"""What a program costs, and whether it is right."""
