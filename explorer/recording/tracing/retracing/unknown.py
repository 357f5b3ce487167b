"""A stand-in that detects whether a call's control flow depends on a counter, a log or the like."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from explorer.recording.tracing.call import active_tracer

# PyTorch's C++ believes `__class__`, and would read a stand-in's memory as one of these.
_NATIVE = torch.Tensor, torch.Generator, torch.UntypedStorage


class Observed(BaseException):
    """An `Unknown` was inspected. As a BaseException, it passes the model's own handlers."""


class Unknown:
    """A value that can be added to, stored and printed. Any use that could branch raises."""

    __slots__ = ("_added", "_path", "_value")

    def __init__(self, path: str, value: Any) -> None:
        self._path, self._value = path, value
        self._added: list[Any] = []  # the end of a list, which is known

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if not issubclass(type(self._value), _NATIVE):
            return type(self._value)
        return self._observe() if active_tracer() else Unknown

    def __getattr__(self, name: str) -> Any:
        if name not in ("appendleft", "extend", "add", "update", "clear"):
            self._observe()
        return self._ignore

    def append(self, item: Any) -> None:
        self._added.append(item)

    def __getitem__(self, key: Any) -> Any:
        return self._added[key] if type(key) is int and -len(self._added) <= key < 0 else self

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __repr__(self) -> str:
        return repr(self._value)

    def _observe(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Observed(self._path)

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        self._added.clear()

    def _derive(self, other: Any = None) -> Unknown:
        if isinstance(other, torch.Tensor):
            self._observe()
        return Unknown(self._path, self._value)

    __bool__ = __int__ = __float__ = __complex__ = __index__ = __hash__ = __len__ = _observe
    __iter__ = __contains__ = __call__ = __array__ = _observe
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _observe
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _derive
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rpow__ = _derive
    __neg__ = __abs__ = __round__ = _derive
    __setitem__ = _ignore
