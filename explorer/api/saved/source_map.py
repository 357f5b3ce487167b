"""The source of each debug handle as JSON. Frames and modules, which repeat, are listed once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from explorer.api.saved.paths import FileNames, each_string, without_folders
from explorer.graph import Frame, Scope, Source

_FRAME_FIELDS = ("file", "line", "function", "code", "cell")
_SCOPE_FIELDS = ("path", "kind", "settings", "call")


def encode(files: FileNames, onnx_file: str = "", **groups: Sequence[Source]) -> dict[str, Any]:
    """The lines of the `onnx_file` stay as they are: its names only look like paths."""
    frames: dict[Frame, int] = {}
    scopes: dict[Scope, int] = {}
    listed = {
        name: [
            {
                "stack": [frames.setdefault(frame, len(frames)) for frame in source.stack],
                "modules": [scopes.setdefault(scope, len(scopes)) for scope in source.scopes],
                "phase": source.phase,
            }
            for source in sources
        ]
        for name, sources in groups.items()
    }
    renamed = (replace(frame, file=files[frame.file]) for frame in frames)
    tables = {
        "frames": [{name: getattr(frame, name) for name in _FRAME_FIELDS} for frame in renamed],
        "modules": [{name: getattr(scope, name) for name in _SCOPE_FIELDS} for scope in scopes],
    }
    tables = each_string(without_folders, tables)
    for frame, saved in zip(frames, tables["frames"], strict=True):
        if onnx_file and frame.file == onnx_file:
            saved["code"] = frame.code
    return tables | listed


def decode(data: dict[str, Any], group: str) -> list[Source]:
    frames = [Frame(*(frame[name] for name in _FRAME_FIELDS)) for frame in data["frames"]]
    scopes = [Scope(**scope) for scope in data["modules"]]
    return [
        Source(
            tuple(frames[index] for index in source["stack"]),
            tuple(scopes[index] for index in source["modules"]),
            source["phase"],
        )
        for source in data[group]
    ]
