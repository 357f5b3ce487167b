"""The passes that a user writes: `Rewrite`s, and plain functions on a `GraphEditor`."""
