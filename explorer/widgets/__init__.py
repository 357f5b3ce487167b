"""Notebook widgets, and their JavaScript and CSS."""
