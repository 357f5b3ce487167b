"""Everything that the lazy device changes in PyTorch, and how to change it back."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from explorer import recursion
from explorer.errors import ExplorerError
from explorer.graph.names import join_path
from explorer.lazy.recorder import DeviceRecorder
from explorer.recording import torch_private
from explorer.recording.ops import recurrent, rewrites
from explorer.recording.ops.tensor import LazyTensor, storage_of
from explorer.recording.shapes import dense, schemas
from explorer.recording.tracing import libraries

aten: Any = torch.ops.aten

_EMPTY = aten.empty.memory_format
_NOT_DENSE = {"SparseLazy": "sparse", "NestedTensorLazy": "nested", "QuantizedLazy": "quantized"}
_CONFLICT = (
    "The lazy device belongs to another backend, such as the one that "
    "torch._lazy.ts_backend.init() installs. Restart Python and initialize only one of them."
)


class Registration:
    def __init__(self, recorder: DeviceRecorder) -> None:
        if torch_private.lazy_device_is_taken():
            raise ExplorerError(_CONFLICT)
        self._recorder = recorder
        self._undo = contextlib.ExitStack()
        try:
            self._undo.enter_context(recursion.headroom)
            self._register_kernels()
            for (owner, name), function in torch_private.lazy_entry_points(self._step).items():
                self._patch(owner, name, lambda _, function=function: function)  # type: ignore[misc]
            self._patch(*torch_private.torchscript_entry_point(), lambda _: _refuse_another_backend)
            self._patch(*torch_private.move_module(), _keeping_ties)
            self._patch(torch.autocast, "__init__", _without_lazy_autocast)
            self._patch(torch, "is_autocast_enabled", _never_for_lazy)
            vars(torch)["lazy"] = types.ModuleType("torch.lazy")  # which `checkpoint` looks for
            self._undo.callback(delattr, torch, "lazy")
            self.verify()
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        self._undo.close()

    def verify(self) -> None:
        with torch_private.plain_eager():
            if not self._recorder.owns(torch.empty(0, device="lazy")):
                raise ExplorerError(_CONFLICT)

    def _step(self, *args: Any, **kwargs: Any) -> None:
        self._recorder.step()

    def _register_kernels(self) -> None:
        """Registers the ops that would not reach our tensors: factories and some composites."""
        library = torch.library.Library("aten", "IMPL")
        self._undo.callback(torch_private.unregister, library)
        like = [
            op
            for name in ("_to_copy", "empty_like")
            for op in torch_private.overloads("aten", name)
        ]
        for op in (*torch_private.factories(), *like):
            if not schemas.out_arguments(op):
                library.impl(op, functools.partial(_record, self._recorder, op), "Lazy")
        for key, kind in _NOT_DENSE.items():
            for name in ("_to_copy", "empty.memory_format"):
                torch_private.register(library, name, key, functools.partial(_refuse, kind))
        library.impl("one_hot", rewrites.one_hot, "AutogradLazy")
        library.impl("max_pool1d", rewrites.max_pool1d, "AutogradLazy")
        for op in recurrent.OPS.values():
            library.impl(
                op, functools.partial(recurrent.record, self._recorder, op), "AutogradLazy"
            )

    def _patch(self, owner: Any, name: str, replace: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, replace(original))
        self._undo.callback(setattr, owner, name, original)


def _record(recorder: DeviceRecorder, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if op is _EMPTY and args == ([0],) and kwargs.get("dtype") is torch.uint8:
        return recorder.no_bytes()  # each batch norm asks for this, and leaves it unused
    kwargs["device"] = recorder.device
    return recorder.dispatch(op, args, kwargs)


def _refuse(kind: str, /, *args: Any, **kwargs: Any) -> None:
    raise dense.not_dense(kind)


def _refuse_another_backend() -> None:
    raise ExplorerError("The lazy device belongs to explorer. Call explorer.lazy.shutdown() first.")


def _keeping_ties(move: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Module.to`, which makes a new Parameter for each use of a tied one, to tie them again
    and to name each weight by its path."""
    thread = threading.local()

    @functools.wraps(move)
    def move_and_tie(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if getattr(thread, "is_moving", False):
            return move(module, *args, **kwargs)
        places = [
            (owner, name, tensor, join_path(path, name))
            for path, child in module.named_modules()
            for owner in torch_private.own_tensors(child)
            for name, tensor in owner.items()
            if tensor is not None
        ]
        libraries.keep_attention_masks()
        thread.is_moving = True
        try:
            result = move(module, *args, **kwargs)
        finally:
            thread.is_moving = False
        moved: dict[int, torch.Tensor] = {}
        for owner, name, tensor, path in places:
            if "lazy" in (tensor.device.type, owner[name].device.type):
                owner[name] = moved.setdefault(id(tensor), owner[name])
            if type(owner[name]) is LazyTensor:
                label = storage_of(owner[name]).label
                label.name, label.is_weight = label.name or path, True
        return result

    return move_and_tie


def _without_lazy_autocast(initialize: Callable[..., None]) -> Callable[..., None]:
    """Lets `autocast("lazy", enabled=False)` pass. Many models do that, and PyTorch refuses it."""

    @functools.wraps(initialize)
    def wrapper(
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if device_type == "lazy" and enabled:
            raise ExplorerError(
                "The lazy device has no autocast. Cast the model with .to(dtype), or use "
                'torch.autocast("cpu") inside explorer.trace.'
            )
        initialize(
            self, "cpu" if device_type == "lazy" else device_type, dtype, enabled, *args, **kwargs
        )

    return wrapper


def _never_for_lazy(is_enabled: Callable[..., bool]) -> Callable[..., bool]:
    def wrapper(*args: Any, **kwargs: Any) -> bool:
        return "lazy" not in (*args, *kwargs.values()) and is_enabled(*args, **kwargs)

    return wrapper
