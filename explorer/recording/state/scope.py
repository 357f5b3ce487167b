"""Decides which objects count as a model's state. A logger, a file or the notebook's kernel does
not: other threads use those, and restoring one would break it."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import functools
import sys
import threading
import types
from collections.abc import MutableMapping, MutableSequence

import torch

from explorer.graph import Frame

_PLAIN_DATA = (
    types.SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
    collections.ChainMap,
    threading.local,
    type(functools.cache(len)),
)
_NEVER_DATA = (enum.Enum, threading.Thread, torch.jit.ScriptModule, torch.fx.Graph, torch.fx.Node)


@functools.lru_cache(maxsize=1024)
def is_users_module(name: str | None) -> bool:
    """Whether the module is a script, a notebook or a source tree, not an installed library."""
    package = (name or "__main__").partition(".")[0]
    if package == "__main__":
        return True
    if package in sys.stdlib_module_names or package in ("explorer", "torch"):
        return False
    module = sys.modules.get(name or "")
    file = getattr(module, "__file__", None) or getattr(sys.modules.get(package), "__file__", "")
    return not Frame(file or "", 0).is_in_library


def is_data(kind: type) -> bool:
    """Whether the attributes of an instance are state."""
    if issubclass(kind, _NEVER_DATA):
        return False
    if issubclass(kind, (torch.nn.Module, *_PLAIN_DATA)) or is_users_module(kind.__module__):
        return True
    package = kind.__module__.partition(".")[0]
    if package == "explorer":
        return callable(vars(kind).get("__get__"))  # a Python op, which wraps the user's function
    return package not in sys.stdlib_module_names and (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, MutableMapping | MutableSequence)
        or any(_works_with_torch(base.__module__) for base in kind.__mro__)
    )


def _works_with_torch(module: str) -> bool:
    imported = getattr(sys.modules.get(module), "__dict__", {})
    return module.startswith("torch") or imported.get("torch") is torch
