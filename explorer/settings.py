"""Limits, each of which an environment variable of the same name can change."""

import math
import os

from explorer.errors import ExplorerError

_DEFAULTS = {
    "EXPLORER_COMPILE_SECONDS": 600,  # for one run of the compiler
    "EXPLORER_LAYOUT_SECONDS": 30,  # for the layouts of one figure
    "EXPLORER_CACHE_MEGABYTES": 2048,
    "EXPLORER_FILE_MEGABYTES": 256,  # of an MLIR file
    "EXPLORER_GRAPH_OPS": 200_000,  # recorded by one trace
    "EXPLORER_PENDING_OPS": 20_000,  # recorded on the lazy device before a step runs
    "EXPLORER_STEP_MEGABYTES": 512,  # of the inputs of earlier steps, which a widget keeps
}


def limit(name: str) -> float:
    text = os.environ.get(name, "").strip()
    try:
        number = float(text) if text else _DEFAULTS[name]
    except ValueError:
        number = math.nan
    if not number >= 0:
        raise ExplorerError(f"{name} must be a number, 0 or more, and is {text!r}.")
    return number
