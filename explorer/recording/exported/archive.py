"""Reads a .pt2 file as data. `torch.export.load` would unpickle it, which can run code."""

from __future__ import annotations

import io
import json
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from explorer.errors import ExplorerError
from explorer.files import kind_of_file
from explorer.recording import torch_private
from explorer.recording.exported.model import ExportedModel
from explorer.recording.exported.nodes import NeedsTrust

_MAJOR_VERSION = 8
_DAMAGED = (zipfile.BadZipFile, LookupError, ValueError, TypeError, RuntimeError, SyntaxError)


def read_pt2(given: str | os.PathLike[str]) -> ExportedModel:
    path = Path(given).expanduser()
    try:
        if (kind := kind_of_file(path)) not in (None, "a .pt2 archive"):
            raise ExplorerError(f"{path} is {kind}, not a program from torch.export.save.")
        with zipfile.ZipFile(path) as archive, torch_private.plain_eager():
            return _Archive(archive).model()
    except OSError as error:
        raise ExplorerError(f"{path} cannot be read: {error.strerror or error}.") from None
    except NeedsTrust as need:
        raise ExplorerError(
            f"{path} {need}, which could run code from the file. If you trust it, pass "
            f"torch.export.load({str(path)!r}) in its place."
        ) from None
    except (*_DAMAGED, AttributeError) as error:
        raise ExplorerError(
            f"{path} is damaged, or is no program from torch.export.save ({error!r:.200}). "
            "Export the model again."
        ) from error


class _Archive:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._members = {name.partition("/")[2]: name for name in archive.namelist()}
        self._storages: dict[str, torch.Tensor] = {}  # tied weights share one

    def model(self) -> ExportedModel:
        if "models/model.json" not in self._members:
            raise NeedsTrust("has no exported program in the form of PyTorch 2.9 and later")
        program = json.loads(self._read("models/model.json"))
        if program["schema_version"]["major"] != _MAJOR_VERSION:
            raise NeedsTrust(f"is in the form of PyTorch {program['torch_version']}")
        tensors = self._tensors("weights") | self._tensors("constants")
        has_namedtuples = bool(program["graph_module"].get("treespec_namedtuple_fields"))
        return ExportedModel(program, tensors, self._examples(has_namedtuples))

    def _read(self, member: str) -> bytes:
        return self._archive.read(self._members[member])

    def _tensors(self, kind: str) -> dict[str, torch.Tensor]:
        if (listing := f"data/{kind}/model_{kind}_config.json") not in self._members:
            raise NeedsTrust(f"holds its {kind} as a pickle")
        entries = json.loads(self._read(listing))["config"]
        return {name: self._tensor(name, f"data/{kind}", entry) for name, entry in entries.items()}

    def _tensor(self, name: str, folder: str, entry: Any) -> torch.Tensor:
        if entry["use_pickle"]:
            raise NeedsTrust(f"holds {name} as a pickle")
        meta, member = entry["tensor_meta"], f"{folder}/{entry['path_name']}"
        dtype = torch_private.exported_codes()["as_scalar_type"][meta["dtype"]]
        shape, strides = ([x["as_int"] for x in meta[key]] for key in ("sizes", "strides"))
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        if member not in self._storages:
            self._storages[member] = torch.frombuffer(bytearray(self._read(member)), dtype=dtype)
        return self._storages[member].as_strided(shape, strides, meta["storage_offset"]["as_int"])

    def _examples(self, has_namedtuples: bool) -> Any:
        """Returns the example inputs, or None if they are missing or not safe to unpickle."""
        try:
            data = self._read("data/sample_inputs/model.pt")
            names = get_unsafe_globals_in_checkpoint(io.BytesIO(data)) if has_namedtuples else ()
            with safe_globals([(_Fields, name) for name in names]):
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except (KeyError, EOFError, pickle.UnpicklingError):
            return None


class _Fields(tuple[Any, ...]):
    """Replaces a namedtuple during unpickling, so that its class is never looked up."""

    def __new__(cls, *fields: Any) -> _Fields:
        return super().__new__(cls, fields)
