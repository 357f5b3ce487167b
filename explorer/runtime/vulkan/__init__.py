"""Finds Vulkan devices, tests their drivers, and says what to compile for each."""
