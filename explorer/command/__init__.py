"""The `explorer` command."""
