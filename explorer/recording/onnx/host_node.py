"""The op that runs one ONNX node on the host."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from explorer.recording.onnx import require


@dataclass(frozen=True)
class HostNode:
    name: str  # such as "onnx.NonZero"
    model: bytes  # a ModelProto that has only this node, and takes the op's operands
    reason: str  # why it is not compiled
    runner: str  # what computes it, as in "runs in ..."

    def __call__(self, *operands: Any) -> Any:
        return self._function(*operands)

    @functools.cached_property
    def _function(self) -> Any:
        model = require("onnx").load_from_string(self.model)
        # A saved program may hold this op where the optional package is not installed.
        return require("explorer.recording.onnx.interpreter").eager_function(model)

    def __repr__(self) -> str:
        return self.name
