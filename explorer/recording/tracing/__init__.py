"""One call of a model under the recorder: its arguments, its result and its effects."""
