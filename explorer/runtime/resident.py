"""Results that stay on a GPU, because the caller only passes them back, as it does a KV cache."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.graph import swap_leaves
from explorer.recording import torch_private
from explorer.runtime.buffers import Buffer

_T: Any = torch.Tensor
_PROPERTIES = (
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad"),
    *("is_cpu", "is_meta", "is_nested", "is_quantized", "is_leaf"),
)
_METADATA = {
    *(_T.size, _T.dim, _T.numel, _T.__len__, _T.is_contiguous, _T.is_floating_point),
    *(_T.stride, _T.storage_offset, _T.is_conj, _T.is_neg),
    *(getattr(_T, name).__get__ for name in _PROPERTIES),
}
_READS_MEMORY = {
    *("numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__"),
    *("__repr__", "__format__", "__deepcopy__", "__reduce_ex__"),
}


class ResidentTensor(torch.Tensor):
    """Stands for a CPU tensor, and turns into that when something first uses its values.

    It cannot turn while PyTorch's C++ holds it, and then stays a wrapper of the downloaded values.
    """

    buffer: Buffer | None  # until that first use

    def __new__(cls, buffer: Buffer) -> ResidentTensor:
        self = torch_private.make_unshareable(cls, *buffer.type)
        self.buffer = buffer
        return self

    @functools.cached_property
    def on_host(self) -> torch.Tensor:
        assert self.buffer
        with torch_private.plain_eager(), torch.inference_mode(self.is_inference()):
            values = self.buffer.copy()
        self.buffer = None  # the caller may now write to the values
        return values

    def _used(self, reads_memory: bool) -> torch.Tensor:
        if self.buffer and torch_private.can_swap(self):
            values = self.on_host
            own = {k: x for k, x in vars(self).items() if k not in ("buffer", "on_host")}
            vars(self).clear()
            torch.utils.swap_tensors(self, values)
            vars(self).update(own)
            return self
        return self.on_host if reads_memory else self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.without_subclass_functions():
            if function not in _METADATA:
                reads = getattr(function, "__name__", "") in _READS_MEMORY
                given = args, kwargs
                args, kwargs = swap_leaves(lambda x: x._used(reads) if type(x) is cls else x, given)
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.prim.device.default:
            return torch.device("cpu")
        args, kwargs = swap_leaves(lambda x: x.on_host if type(x) is cls else x, (args, kwargs))
        return function(*args, **kwargs or {})


def device_buffer(tensor: Any) -> Buffer | None:
    """Returns the buffer of a result that is still on its device."""
    return tensor.buffer if type(tensor) is ResidentTensor else None


class FedBackResults:
    """Learns which results of a program come back as arguments, and leaves those on the device."""

    def __init__(self) -> None:
        self._positions: set[int] = set()
        self._latest: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def note_arguments(self, arguments: Sequence[Any]) -> None:
        given = set(map(id, arguments))
        self._positions.update(n for n, x in list(self._latest.items()) if id(x) in given)

    def converter(self, outputs: Sequence[Buffer]) -> Callable[[Buffer], torch.Tensor]:
        """Returns a function that makes the caller's tensor of one of a call's outputs."""
        positions = {buffer: n for n, buffer in enumerate(outputs)}

        def as_tensor(buffer: Buffer) -> torch.Tensor:
            if positions[buffer] in self._positions and buffer.is_only_on_device:
                return ResidentTensor(buffer)
            self._latest[positions[buffer]] = result = buffer.copy()
            return result

        return as_tensor
