"""The tensor that records what is done to it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy
import torch

from explorer.errors import ExplorerError
from explorer.graph import leaves
from explorer.recording import torch_private


class LazyTensor(torch.Tensor):
    """A tensor with a geometry and no memory. Its state lives on its storage object, so that views,
    `detach()` and assignment to `.data` share and swap it as they do real memory."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) is cls and (recorder := recorder_of(args[0])).is_open:
            return recorder.dispatch(op, args, kwargs)
        recorders = {recorder_of(x) for x in leaves((args, *kwargs.values())) if type(x) is cls}
        recorder = max(recorders, key=lambda recorder: recorder.is_open)
        return recorder.dispatch(op, args, kwargs)

    # These read memory without going through the dispatcher.

    def item(self) -> Any:
        return _observed(self, torch.Tensor.item)

    def tolist(self) -> Any:
        return _observed(self, torch.Tensor.tolist)

    def numpy(self, *, force: bool = False) -> numpy.ndarray:
        needs_grad = self.requires_grad and torch.is_grad_enabled()
        if needs_grad and not force:
            raise RuntimeError(
                "Can't call numpy() on Tensor that requires grad. "
                "Use tensor.detach().numpy() instead."
            )
        array = _observed(self, torch.Tensor.numpy)
        array.flags.writeable = False  # it is a copy, so a write would be lost
        return array

    def __bool__(self) -> bool:
        return _observed(self if self.dtype == torch.bool else self != 0, bool)

    def __int__(self) -> int:
        return _observed(self, int)

    def __index__(self) -> int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self)

    def __float__(self) -> float:
        return _observed(self, float)

    def __complex__(self) -> complex:
        return _observed(self, complex)

    def __dlpack__(self, **options: Any) -> Any:  # type: ignore[override]
        return _observed(self, lambda real: real.__dlpack__(**options))

    def data_ptr(self) -> int:
        raise ExplorerError(
            "A recorded tensor has no memory to point at. Put the code that needs the pointer "
            "in a function marked @explorer.python_op, which is given real tensors."
        )

    def apply_(self, *args: Any) -> torch.Tensor:  # type: ignore[override]
        raise ExplorerError(
            "apply_ and map_ call Python on each element, which cannot be recorded. Use tensor "
            "ops, or put the call in a function marked @explorer.python_op."
        )

    map_ = map2_ = apply_  # type: ignore[assignment]

    def __format__(self, spec: str) -> str:
        if self.dim() == 0:
            return _peeked(self, lambda real: format(real, spec))
        return object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        text = _peeked(self, lambda real: repr(real.requires_grad_(self.requires_grad)))
        return text if self.device.type == "cpu" else f"{text[:-1]}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        def reduce(real: torch.Tensor) -> Any:
            if isinstance(self, torch.nn.Parameter):
                real = torch.nn.Parameter(real, False)
            return real.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

        return _observed(self, reduce)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        clone = self.detach().clone().requires_grad_(self.requires_grad)
        clone.__dict__ = copy.deepcopy(self.__dict__, memo)
        if self.is_leaf and self.grad is not None:
            clone.grad = copy.deepcopy(self.grad, memo)
        return clone


def storage_of(tensor: torch.Tensor) -> Any:
    """Returns the `Storage` of a lazy tensor, or None for any other tensor."""
    return getattr(tensor.untyped_storage(), "recorded", None)


def recorder_of(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage().recorded.recorder  # type: ignore[attr-defined]


def _observed(tensor: torch.Tensor, convert: Callable[[torch.Tensor], Any]) -> Any:
    """Applies `convert` to the values, for code that may branch on them. A trace adds a guard."""
    with torch_private.plain_eager():
        return convert(recorder_of(tensor).observe(tensor))


def _peeked(tensor: torch.Tensor, convert: Callable[[torch.Tensor], Any]) -> Any:
    with torch_private.plain_eager():
        return convert(recorder_of(tensor).peek(tensor))
