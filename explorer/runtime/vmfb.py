"""Any IREE module, with its functions offered to Python."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch

from explorer.errors import DeviceError, ExplorerError
from explorer.recording import torch_private
from explorer.runtime import abi
from explorer.runtime.context import Context
from explorer.runtime.devices import Device, open_device
from explorer.runtime.modules import LoadedModule

_mapped: weakref.WeakKeyDictionary[Context, list[_MappedFile]] = weakref.WeakKeyDictionary()


class MissingFunction(ExplorerError, AttributeError, KeyError):
    __str__ = Exception.__str__  # KeyError would put the message in quotes


def load_vmfb(
    source: str | os.PathLike[str] | bytes,
    device: str | Device | None = None,
    *,
    context: Module | None = None,
) -> Module:
    """Maps a `.vmfb` file, or copies its bytes.

    With `context=`, a module that is loaded already, it joins that module's context and device,
    and can call the modules there.
    """
    shared = _context(device, context)
    if isinstance(source, bytes | bytearray | memoryview):
        return Module(LoadedModule(bytes(source), shared.device, None, shared, "The module"))
    if not isinstance(source, str | os.PathLike):
        raise ExplorerError(
            f"load_vmfb() takes one module's path or bytes, not a {type(source).__name__}. "
            "To load several together, pass the first as context= with each of the others."
        )
    file = _MappedFile(os.fspath(source))
    module = LoadedModule(file.memory, shared.device, None, shared, file.path)
    _mapped.setdefault(shared, []).append(file)
    weakref.finalize(shared, file.release, shared.vm_context, module.image.vm_module)
    return Module(module)


def _context(device: str | Device | None, beside: Module | None) -> Context:
    if beside is None:
        opened = open_device(device)
        opened.require_vmfb()
        return Context(opened)
    if not isinstance(beside, Module):
        raise ExplorerError(f"context= takes a module from load_vmfb(), not {beside!r}.")
    shared = beside._loaded.context
    if device is not None and open_device(device) is not shared.device:
        raise DeviceError(
            f"The context is on {shared.device.name}, so a module for {device!r} cannot join it."
        )
    _require_unchanged(shared)
    return shared


class Module:
    """A loaded IREE module. Its functions are its attributes and items, and it iterates over their
    names. It has no other attribute, so that a function may have any name."""

    def __init__(self, loaded: LoadedModule) -> None:
        self._loaded, vm_module = loaded, loaded.image.vm_module
        self._name = vm_module.name
        self._names = [name for name in vm_module.function_names if not _is_internal(name)]
        self._functions: dict[str, Function] = {}

    def __getitem__(self, name: str) -> Function:
        if name not in self._names:
            raise MissingFunction(
                f"The module {self._name!r} has no function {name!r}. Its functions are: "
                f"{', '.join(self._names) or 'none'}."
            )
        if name not in self._functions:
            _require_unchanged(self._loaded.context)
            self._functions[name] = Function(self._loaded, name)
        return self._functions[name]

    def __getattr__(self, name: str) -> Function:
        if "_functions" not in vars(self):  # as when it is being copied
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __dir__(self) -> Iterable[str]:
        return self._names

    def __repr__(self) -> str:
        return f"<Module {self._name} on {self._loaded.device.name}: {', '.join(self._names)}>"


def _is_internal(function: str) -> bool:
    return function in ("__init", "__deinit") or function.endswith("$async")


class Function:
    """Returns NumPy arrays if it was given some and no torch tensor, and torch tensors if not."""

    def __init__(self, module: LoadedModule, name: str) -> None:
        self._module, self._name = module, name
        vm_module = module.image.vm_module
        self._parameters, self._results = abi.signature(vm_module.lookup_function(name))
        takes = ", ".join(f"{port.name}: {port.type}" for port in self._parameters)
        gives = ", ".join(port.type for port in self._results)
        self._signature = f"{vm_module.name}.{name}({takes}) -> ({gives})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        later = [port.name for port in self._parameters[len(args) :]]
        if len(args) > len(self._parameters) or set(later) != set(kwargs):
            named = f" and {', '.join(kwargs)} by name" if kwargs else ""
            raise ExplorerError(
                f"{self._signature} takes {len(self._parameters)} arguments, and was given "
                f"{len(args)}{named}."
            )
        values = [*args, *(kwargs[name] for name in later)]
        _require_unchanged(self._module.context)
        with torch_private.plain_eager():
            results = self._call(values)
        if any(isinstance(x, numpy.ndarray) for x in values) and not any(
            map(torch.is_tensor, values)
        ):
            results = [_as_numpy(result) for result in results]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _call(self, values: list[Any]) -> list[Any]:
        try:
            inputs = [port.to_vm(x) for port, x in zip(self._parameters, values, strict=True)]
            dtypes = [port.dtype if port.is_tensor else None for port in self._results]
            results = self._module.call(self._name, inputs, dtypes)
        except ExplorerError as error:
            raise type(error)(f"{error}\nThe function is {self._signature}.") from None
        return [port.from_vm(x) for port, x in zip(self._results, results, strict=True)]

    def __repr__(self) -> str:
        return f"<Function {self._signature}>"


def _as_numpy(result: Any) -> Any:
    """Converts a tensor to an array, unless it is bfloat16, which NumPy lacks."""
    return result.numpy() if torch.is_tensor(result) and result.dtype != torch.bfloat16 else result


class _MappedFile:
    """A mapped file that notices when it is overwritten, after which IREE must not read it."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        try:
            # The descriptor stays open to follow this file, whatever later takes its name.
            self._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._stamp = self._current_stamp()
            self.memory = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ExplorerError(f"{path} cannot be read: {error.strerror}.") from None
        except ValueError:
            raise ExplorerError(f"{path} is empty. Compile it again.") from None

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    @property
    def has_changed(self) -> bool:
        return self._current_stamp() != self._stamp

    def release(self, *readers: Any) -> None:
        """Leaks the readers of an overwritten file, since IREE reads a module as it frees it."""
        for reader in readers if self.has_changed else ():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(reader))


def _require_unchanged(context: Context) -> None:
    for file in _mapped.get(context, ()):
        if file.has_changed:
            raise ExplorerError(
                f"{file.path} has been overwritten since it was mapped. Load it again, or pass "
                "its bytes to load_vmfb() to keep a copy."
            )
