"""Writes down each module that is loaded and each call of it. docs/formats.md has the format.

An event is written only once the files that it names are whole, and is flushed at once, so
whatever a crash leaves behind can be replayed up to the cut.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from explorer import files, forks
from explorer.errors import ExplorerError
from explorer.graph.types import dtype_label
from explorer.runtime import stored
from explorer.runtime.buffers import Buffer
from explorer.runtime.context import Context, Image

FORMAT, VERSION = "explorer call log", 1
LOG_FILES = "calls-*.jsonl"
DATA_FOLDER = "data"

_lock = forks.released_in_child(threading.RLock())
_open: list[_Log] = []
_thread = threading.local()


@contextlib.contextmanager
def record_calls(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Logs the calls of compiled modules that any thread makes meanwhile, for `explorer replay`.

    The logs that the folder holds already are kept.
    """
    log = _Log(folder)
    _open.append(log)
    try:
        yield log.folder
    finally:
        _open.remove(log)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Stops logging this thread's calls inside the block."""
    _thread.is_paused = True
    try:
        yield
    finally:
        _thread.is_paused = False


def note_modules(context: Context) -> None:
    for log in _active():
        with log.writing():
            log.note_modules(context)


def logged(
    context: Context, image: Image, function: str, inputs: Sequence[Any], invoke: Callable[[], Any]
) -> list[Any]:
    """Makes a call and logs it. The call is logged first, since it may end the process."""
    if not (logs := _active()):
        return invoke()
    calls = {}
    for log in logs:
        with log.writing():
            calls[log] = log.note_call(context, image, function, inputs)
    try:
        results = invoke()
    except ExplorerError as error:
        for log, call in calls.items():
            with log.writing():
                log.write(event="error", call=call, message=str(error))
        raise
    for log, call in calls.items():
        with log.writing():
            log.write(event="return", call=call, results=log.values(results))
    return results


def _active() -> list[_Log]:
    folder = os.environ.get("IREE_SAVE_CALLS")
    if not (_open or folder) or getattr(_thread, "is_paused", False):
        return []
    logs = list(_open)
    if folder:
        with _lock:
            logs.append(_log_of_process(folder, os.getpid()))
    return [log for log in logs if log.works]


@functools.cache
def _log_of_process(folder: str, process: int) -> _Log:
    return _Log(folder)


class _Log:
    """One process's log. Several may share a folder, and then share its data."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.works = True
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._modules, self._calls = itertools.count(1), itertools.count(1)
        try:
            self.folder = Path(folder).expanduser().absolute()
            (self.folder / DATA_FOLDER).mkdir(parents=True, exist_ok=True)
            self._path = self._new_file()
            self.write(format=FORMAT, version=VERSION)
        except (OSError, TypeError) as error:
            raise ExplorerError(
                f"Calls cannot be recorded in {folder!r}: {error}. Name a folder that can be "
                "written to."
            ) from None

    def _new_file(self) -> Path:
        for number in itertools.count(1):
            path = self.folder / LOG_FILES.replace("*", f"{number:04}")
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
        return path

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Holds the lock. A full disk ends the log with a warning, and not the user's run."""
        try:
            with _lock:
                yield
        except OSError as error:
            self.works = False
            warnings.warn(f"The call log in {self.folder} ends here: {error}.", stacklevel=1)

    def write(self, **event: Any) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    def note_modules(self, context: Context) -> None:
        """Logs a context's new modules, including any that were loaded before the log began."""
        images = list(context.images.values())
        for image in images:
            if image in self._numbers:
                continue
            self._numbers[image] = next(self._modules)
            binary, target = image.binary, context.device.target
            mlir = binary and (binary.portable() if binary.portable else binary.mlir)
            self.write(
                event="load",
                module=self._numbers[image],
                context=self._numbers[images[0]],
                name=image.vm_module.name,
                device=context.device.name,
                hardware=context.device.description,
                vmfb=self._keep(image.vmfb, ".vmfb"),
                mlir=mlir and self._keep(mlir.encode(), ".mlir"),
                optimize=binary and set(target.tuning) <= set(binary.flags),
            )

    def note_call(self, context: Context, image: Image, function: str, inputs: Any) -> int:
        self.note_modules(context)
        call = next(self._calls)
        self.write(
            event="call",
            call=call,
            module=self._numbers[image],
            function=function,
            arguments=self.values(inputs),
        )
        return call

    def values(self, values: Sequence[Any]) -> list[dict[str, Any]]:
        return [self._value(value) for value in values]

    def _value(self, value: Buffer | int | float) -> dict[str, Any]:
        if not isinstance(value, Buffer):
            return {"float": repr(value)} if isinstance(value, float) else {"int": value}
        return {
            "tensor": self._keep(stored.tensors_to_bytes({"data": value.copy()}), ".safetensors"),
            "shape": value.type.shape,
            "dtype": dtype_label(value.dtype),
        }

    def _keep(self, data: Any, suffix: str) -> str:
        """Stores data under its digest, so unchanged weights are stored once. Returns the name."""
        path = self.folder / DATA_FOLDER / (stored.digest(data) + suffix)
        if not path.exists() or path.stat().st_size != len(data):
            files.replace(path, data, sync=False)
        return path.name
