"""Turns a kernel's Python source into kernel IR."""
