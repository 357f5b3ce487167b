"""Measurements painted on a diagram."""
