"""A scene or a diagram as a file."""
