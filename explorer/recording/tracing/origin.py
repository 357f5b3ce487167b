"""The user's own callable, kept beside its recording so that the two can be compared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.graph import Value
from explorer.recording.state import Snapshot


def _autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


@dataclass(frozen=True, eq=False)
class Origin:
    model: Any
    names: tuple[str, ...]  # of the traced call's arguments
    positional: int  # how many of them were passed by position
    state: Snapshot  # before the traced call
    tensors: Mapping[Value, torch.Tensor]  # the model's own, for each input that stands for one
    volatile: frozenset[str]  # the paths of the state that a call changes
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    autocast: torch.dtype | None = field(default_factory=_autocast_dtype)

    @contextlib.contextmanager
    def traced_modes(self) -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self.has_grad),
            torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
        ):
            yield
