"""PyTorch's `lazy` device, compiled by IREE. It stands in for torch-mlir's reference backend."""

from explorer.lazy.backend import (
    get_latest_computation,
    history,
    initialize,
    mark_step,
    metrics,
    set_parameter_name,
    shutdown,
)

# The reference backend's spellings.
_initialize = initialize
_shutdown = shutdown

__all__ = [
    "get_latest_computation",
    "history",
    "initialize",
    "mark_step",
    "metrics",
    "set_parameter_name",
    "shutdown",
]
