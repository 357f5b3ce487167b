"""Immutable tensor data, which moves between the host and a device only when it has to.

A device that runs on the host's processor shares the memory, through DLPack.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Iterable
from typing import Any

import iree.runtime as iree
import numpy
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from explorer.errors import DeviceError, ExplorerError
from explorer.graph import TensorType
from explorer.runtime.devices import Device

_ELEMENTS = {
    torch.bool: iree.HalElementType.BOOL_8,
    torch.uint8: iree.HalElementType.INT_8,
    torch.int8: iree.HalElementType.INT_8,
    torch.int16: iree.HalElementType.INT_16,
    torch.int32: iree.HalElementType.INT_32,
    torch.int64: iree.HalElementType.INT_64,
    torch.float16: iree.HalElementType.FLOAT_16,
    torch.bfloat16: iree.HalElementType.BFLOAT_16,
    torch.float32: iree.HalElementType.FLOAT_32,
    torch.float64: iree.HalElementType.FLOAT_64,
}
# Types that other people's modules take, and that ours never do.
_FOREIGN = {
    torch.uint16: iree.HalElementType.UINT_16,
    torch.uint32: iree.HalElementType.UINT_32,
    torch.uint64: iree.HalElementType.UINT_64,
    torch.complex64: iree.HalElementType.COMPLEX_64,
    torch.complex128: iree.HalElementType.COMPLEX_128,
}
_STAND_INS = {torch.bool: torch.uint8, torch.bfloat16: torch.int16}
_SHARED_DTYPES = _ELEMENTS.keys() - {torch.bool}  # a device's bools have undefined upper bits
SHARED_ALIGNMENT = 64  # what IREE asks for, and PyTorch's own allocations have
_COPIED_BY_ONE_THREAD = range(2**16, 2**23)  # bytes
_DLPACK_CPU, _BYTE = 1, numpy.dtype("u1")
_ANY_ACCESS = 7  # read, write and discard: other people's modules may write to their arguments
_UNALIGNED_ACCESS = 16


_weights: weakref.WeakValueDictionary[tuple[int, Device], Buffer] = weakref.WeakValueDictionary()


class Buffer:
    __slots__ = ("__weakref__", "_alignment", "_device", "_host", "_session", "_view", "dtype")

    def __init__(self, host: torch.Tensor, alignment: int = SHARED_ALIGNMENT) -> None:
        """`host` is contiguous, and nobody writes to it while the buffer is in use. It is copied
        for a device unless it has the `alignment` that the device's code assumes."""
        self.dtype, self._alignment = host.dtype, alignment
        self._host: torch.Tensor | None = host
        self._device: Device | None = None
        self._session: Any = None  # the device's, when the view was made
        self._view: Any = None

    @classmethod
    def on_device(
        cls, device: Device, view: Any, dtype: torch.dtype, session: Any = None
    ) -> Buffer:
        self = cls.__new__(cls)
        self.dtype, self._host, self._device, self._view = dtype, None, device, view
        self._session, self._alignment = session or device.session, SHARED_ALIGNMENT
        return self

    @property
    def type(self) -> TensorType:
        return TensorType(
            tuple((self._view if self._host is None else self._host).shape), self.dtype
        )

    @property
    def numel(self) -> int:
        return math.prod(self._view.shape) if self._host is None else self._host.numel()

    @property
    def is_only_on_device(self) -> bool:
        return self._host is None

    def to_host(self) -> torch.Tensor:
        """Returns the values, which must not be written to."""
        if self._host is None:
            shared = self._shared()
            self._host = self._download() if shared is None else shared
        return self._host

    def copy(self) -> torch.Tensor:
        """Returns the values in a tensor of the caller's own."""
        values = self._shared() if self._host is None else self._host
        return self._download() if values is None else _copied(values)

    def settled(self) -> Buffer:
        """Returns a buffer whose values will not change: this one, unless it is a live weight."""
        return self

    def on(self, device: Device) -> Any:
        """Returns the values as a buffer view on the device, uploading them only the first time."""
        if self._session is not (session := device.session):
            host = self.to_host()
            if not host.is_cpu:  # its address would mean nothing to the host
                raise DeviceError(
                    f"{device.name} was given {self.type} on the device {host.device}, which it "
                    "cannot read. A Python op or kernel must return tensors on the CPU."
                )
            if self.is_shared_by(device) and host.data_ptr() % self._alignment == 0:
                self._view = session.hal.from_dlpack_capsule(
                    to_dlpack(host), memory_access=_ANY_ACCESS | _UNALIGNED_ACCESS
                )
            else:
                self._view = self._upload(device)
            self._device, self._session = device, session
        return self._view

    def is_shared_by(self, device: Device) -> bool:
        return device.shares_memory and self.dtype in _SHARED_DTYPES

    def _shared(self) -> torch.Tensor | None:
        """Returns a tensor that aliases the device's memory, or None if there can be none."""
        assert self._device is not None
        if not self.is_shared_by(self._device):
            return None
        try:
            capsule = self._session.hal.create_dlpack_capsule(self._view, _DLPACK_CPU, 0)
        except ValueError:  # it is read-only, as a module's constants are
            return None
        tensor = from_dlpack(capsule)
        return tensor if tensor.dtype is self.dtype else tensor.view(self.dtype)

    def _download(self) -> torch.Tensor:
        try:
            return download(self._view, self.dtype, self._session)
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"{self.type} cannot be read from the device: {error}") from None

    def _upload(self, device: Device) -> Any:
        try:
            return upload(self.to_host(), device.session)
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"{device.name} has no room for {self.type}: {error}") from None


def shared_buffer(weight: Buffer | torch.Tensor, device: Device) -> Buffer:
    """Returns a weight's buffer, which all programs on the device that use that tensor share."""
    if isinstance(weight, Buffer):
        return weight.settled()
    return _weights.setdefault((id(weight), device), Buffer(weight))


def as_buffers(data: Iterable[Buffer | torch.Tensor]) -> list[Buffer]:
    return [x if isinstance(x, Buffer) else Buffer(x) for x in data]


def _copied(values: torch.Tensor) -> torch.Tensor:
    """Copies on one thread, as PyTorch's pool would go on spinning on the next call's cores."""
    is_plain = values.dtype in _ELEMENTS and values.layout == torch.strided and values.is_cpu
    if not (is_plain and values.nbytes in _COPIED_BY_ONE_THREAD and values.is_contiguous()):
        return values.clone()
    copy = torch.empty_like(values)
    ctypes.memmove(copy.data_ptr(), values.data_ptr(), values.nbytes)
    return copy


def upload(tensor: torch.Tensor, session: Any) -> Any:
    """Copies a contiguous tensor to a new buffer view."""
    data, element = _array_of(tensor).ravel().view("u1"), (_ELEMENTS | _FOREIGN)[tensor.dtype]
    return session.upload(data, tuple(tensor.shape), int(element))


def download(view: Any, dtype: torch.dtype, session: Any) -> torch.Tensor:
    """Copies a buffer view to a new tensor."""
    if dtype == torch.bool and not view.shape:  # a check's flag, which most calls read
        return torch.from_numpy(numpy.array(session.download(view, _BYTE).item() & 1, bool))
    tensor = torch.empty(view.shape, dtype=dtype)
    target = _array_of(tensor)
    if target.size:
        target[...] = session.download(view, target.dtype)
    if dtype == torch.bool:
        target &= 1  # only the lowest bit of an i1 is defined
    return tensor


def dtype_of(view: Any) -> torch.dtype:
    element = iree.HalElementType(view.element_type).name  # such as SINT_32
    spelled = element.lower().replace("_", "").replace("sint", "int").replace("bool8", "bool")
    dtype = vars(torch).get(spelled)
    if not isinstance(dtype, torch.dtype) or element.endswith("_4"):
        raise ExplorerError(f"A result has elements of type {element}, which PyTorch lacks.")
    return dtype


def _array_of(tensor: torch.Tensor) -> numpy.ndarray:
    """Returns a NumPy view of the tensor, in a type that IREE's bindings take."""
    return (tensor.view(_STAND_INS[tensor.dtype]) if tensor.dtype in _STAND_INS else tensor).numpy()
