"""Where each part goes: a diagram becomes a scene."""
