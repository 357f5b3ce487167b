"""What the two ways to capture a running program, `lazy/` and `dynamo/`, tell of their steps."""
