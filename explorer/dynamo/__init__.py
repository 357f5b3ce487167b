"""The backend of `torch.compile(model, backend="explorer")`."""

from explorer.dynamo.backend import backend, get_latest_computation, history, metrics, reset

__all__ = ["backend", "get_latest_computation", "history", "metrics", "reset"]
