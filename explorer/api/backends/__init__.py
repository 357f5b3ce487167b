"""Ahead-of-time backends: a user's own compiler and runtime, after PyTorch's `to_backend`."""

from explorer.api.backends.failures import BackendError
from explorer.api.backends.lowered import LoweredModule
from explorer.api.backends.registry import register_backend, to_backend

__all__ = ["BackendError", "LoweredModule", "register_backend", "to_backend"]
