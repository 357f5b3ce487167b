"""An IREE module whose IR was written or edited by hand, and so runs in a child process."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import iree.runtime as iree
import torch

from explorer.errors import DeviceError
from explorer.runtime import abi, buffers, openmp
from explorer.runtime.children.module import Argument, ChildModule
from explorer.runtime.drivers import subnormals
from explorer.runtime.drivers.remote import RemoteSession
from explorer.runtime.drivers.session import vm_instance

_FLAGS = "IREE_PY_RUNTIME_FLAGS"


class IsolatedModule(ChildModule):
    def invoke(self, name: str, arguments: Sequence[Argument]) -> list[torch.Tensor]:
        with self._loaded(name, arguments) as (session, call):
            results = zip(session.invoke(*call), self._ports(name)[1], strict=True)
            return [_from_child(result, port, session) for result, port in results]

    def seconds(self, name: str, arguments: Sequence[Argument]) -> float:
        openmp.rest_idle_threads()
        with self._loaded(name, arguments) as (session, call):
            return session.seconds(*call)

    @contextlib.contextmanager
    def _loaded(self, name: str, arguments: Sequence[Argument]) -> Iterator[tuple[Any, Any]]:
        """Gives a session, and the context, function and inputs that its `invoke` takes."""
        pairs = zip(arguments, self._ports(name)[0], strict=True)
        given = [x if port.is_tensor else port.to_vm(x) for x, port in pairs]
        with self._in_sandbox() as (session, seconds):
            session.timeout = seconds
            if session not in self._in_session:
                context = session.new_context()
                self._in_session[session] = context, session.register(context, self.binary.code)
            context, module = self._in_session[session]
            inputs = [buffers.upload(x, session) if torch.is_tensor(x) else x for x in given]
            yield session, (context, session.lookup(module, name), inputs)

    @functools.cached_property
    def _in_session(self) -> Any:
        """The context and the module in each session that has loaded it."""
        return weakref.WeakKeyDictionary()

    def _ports(self, name: str) -> list[list[abi.Port]]:
        """Returns the parameters and the results, with the types that the MLIR declares."""
        if (function := self._vm_module.lookup_function(name)) is None:
            raise DeviceError(f"The edited IR has no public function @{name}. Keep its name.")
        compiled = abi.signature(function)
        if list(map(len, compiled)) != list(map(len, self.functions[name])):
            raise DeviceError(
                f"The edit changed how many parameters or results @{name} has. Keep its signature."
            )
        return [
            [replace(port, declared=type) for port, type in zip(*side, strict=True)]
            for side in zip(compiled, self.functions[name], strict=True)
        ]

    @functools.cached_property
    def _vm_module(self) -> Any:
        return iree.VmModule.copy_buffer(vm_instance(), self.binary.code)

    def _start_worker(self) -> RemoteSession:
        device, flags = self.device, os.environ.get(_FLAGS, "")
        if not device.shares_memory:
            assert device.connect
            return device.connect()
        if "task_topology" not in flags:
            flags += f" --task_topology_group_count={torch.get_num_threads()}"
        session = RemoteSession((device.uri,), os.environ | {_FLAGS: flags})
        if device.uri == "local-task":
            subnormals.keep(session)
        return session


def _from_child(result: Any, port: abi.Port, session: RemoteSession) -> torch.Tensor:
    if not port.is_tensor:
        return torch.tensor(port.from_vm(result), dtype=port.dtype)
    dtype = buffers.dtype_of(result)
    if port.dtype and str(port.dtype) == str(dtype).replace("int", "uint"):  # IREE drops the sign
        dtype = port.dtype
    return buffers.download(result, dtype, session)
