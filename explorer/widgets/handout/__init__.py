"""The widget saved as one HTML file."""
