"""Notices that a model or its inputs are no longer those that a verdict was about."""

from __future__ import annotations

import threading
import time
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from IPython import get_ipython

from explorer.recording import torch_private
from explorer.recording.state import Snapshot

_SHORTEST_PAUSE_SECONDS = 0.25
_PAUSE_PER_LOOK = 100  # so that looking takes a hundredth of the time at most
_MOST_BYTES_READ = 2**25  # beyond it, values are sampled


class Watch:
    """Looks after each cell, and now and then while one runs. It ends at the first change."""

    def __init__(self, things: Mapping[str, Any], on_change: Callable[[], None]) -> None:
        """`on_change` is a method, whose object is not kept alive."""
        self._on_change, self._shell = weakref.WeakMethod(on_change), get_ipython()
        self._objects: Snapshot | None = Snapshot(things)
        self._marks, self._checksum = _marks(self._objects), _checksum(self._objects)
        self._ended, self._ending = threading.Event(), threading.Lock()
        if self._shell:
            self._shell.events.register("post_run_cell", self._after_cell)
        threading.Thread(target=self._poll, name="explorer-watch", daemon=True).start()

    @property
    def is_on(self) -> bool:
        return not self._ended.is_set()

    def look(self, at_values: bool = True) -> None:
        """Looks for changes. A write through `.data` or NumPy shows only `at_values`."""
        objects, on_change = self._objects, self._on_change()
        if objects is None or on_change is None:
            self.end()
            return
        try:
            has_changed = (
                _marks(objects) != self._marks
                or any(objects.changed())
                or (at_values and _checksum(objects) != self._checksum)
            )
        except RuntimeError:  # a cell is changing a container while we read it
            has_changed = True
        if has_changed and self.end():
            on_change()

    def end(self) -> bool:
        """Stops watching. Returns False if it had stopped already."""
        with self._ending:
            if not self.is_on:
                return False
            self._ended.set()
            self._objects = None
            if self._shell:
                self._shell.events.unregister("post_run_cell", self._after_cell)
            return True

    def _after_cell(self, _: Any) -> None:
        self.look()

    def _poll(self) -> None:
        pause = _SHORTEST_PAUSE_SECONDS
        while not self._ended.wait(pause):
            started = time.thread_time()
            self.look(at_values=False)
            pause = max(_SHORTEST_PAUSE_SECONDS, (time.thread_time() - started) * _PAUSE_PER_LOOK)


def _tensors(objects: Snapshot) -> list[torch.Tensor]:
    """Returns the snapshot's tensors whose memory can be read."""
    return [
        x
        for x in objects.objects(torch.Tensor)
        if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and x.layout == torch.strided
        if not (x.is_nested or x.is_quantized)
    ]


def _marks(objects: Snapshot) -> list[tuple[Any, ...]]:
    return [(torch_private.writes_to(x), x.shape, x.dtype) for x in _tensors(objects)]


def _checksum(objects: Snapshot) -> int:
    tensors, checksum = _tensors(objects), 0
    step = sum(x.nbytes for x in tensors) // _MOST_BYTES_READ + 1
    with torch_private.plain_eager():
        for tensor in tensors:
            sample = tensor.detach().flatten()[::step]
            packed = torch.empty(sample.shape, dtype=sample.dtype, device="cpu").copy_(sample)
            checksum = zlib.crc32(packed.view(torch.uint8).numpy().data, checksum)
    return checksum
