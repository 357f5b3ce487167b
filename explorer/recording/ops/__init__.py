"""The lazy tensor, and how each op that reaches it becomes pure nodes."""
