"""The options, history and metrics that `lazy/` and `dynamo/` share."""
