"""A session that lives in a child process, as each GPU's does.

A driver may crash, and brings libraries of its own: Mesa's LLVM and the one that `import mlir`
loads cannot share a process.
"""

from __future__ import annotations

import collections
import contextlib
import os
import platform
import queue
import sys
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import psutil

from explorer.compiler.process import tool
from explorer.errors import DeviceError
from explorer.processes.child import ChildFailed
from explorer.processes.worker import Request, Worker
from explorer.runtime.drivers import prebuilt, session, sleeping_wait

_IDLE_SECONDS = 0.05
_TIDY_SECONDS = 1.0  # between looks, while idle, for objects to free and for a driver that died
_CAN_SLEEP = (sys.platform, platform.machine()) == ("linux", "x86_64")


@dataclass(eq=False)
class Proxy:
    """Stands for one of IREE's objects in the child. Only a buffer view has a shape and a type."""

    number: int
    shape: Sequence[int] = ()
    element_type: int = 0


class RemoteSession(Worker):
    """A proxy that has the methods of `Session`."""

    timeout: float | None = None  # of each request; whoever sets one also reports a crash

    def __init__(
        self, address: Sequence[str], environment: Mapping[str, str], spins: bool = False
    ) -> None:
        """A driver that `spins` while it waits, as lavapipe does, is stopped between uses, and
        is made to sleep during them."""
        self._spins, self._driver = spins, address[0].replace("vulkan", "Vulkan")
        self._released: collections.deque[int] = collections.deque()
        try:
            super().__init__([session.__file__, sleeping_wait.__file__], environment, stderr=None)
        except OSError as error:
            raise DeviceError(f"The {self._driver} driver could not be started: {error}.") from None
        try:
            if spins and _CAN_SLEEP:
                code = prebuilt.binary("sleeping_wait", sleeping_wait.SOURCE.read_text("utf-8"))
                self._ask("make_waits_sleep", code, tool("iree-lld"))
            self.hal = self._ask("open", *address)
        except BaseException:
            self.close()
            raise

    def _ask(self, method: str, *arguments: Any) -> Any:
        if self._parent != os.getpid():
            raise DeviceError(
                "This tensor is on a GPU of the process that this one was forked from. "
                'Read it before the fork, or start workers with multiprocessing_context="spawn".'
            )
        try:
            return self.call(method, *arguments, timeout=self.timeout)
        except ChildFailed as failure:
            if self.timeout is not None:
                raise
            raise DeviceError(
                f"The {self._driver} driver crashed ({failure.crash or failure.status}), and the "
                "tensors that only it held are lost. The next call starts it afresh; if that fails "
                "too, choose another device."
            ) from None

    new_context = partialmethod(_ask, "new_context")
    register = partialmethod(_ask, "register")
    lookup = partialmethod(_ask, "lookup")
    invoke = partialmethod(_ask, "invoke")
    seconds = partialmethod(_ask, "seconds")
    upload = partialmethod(_ask, "upload")
    download = partialmethod(_ask, "download")

    def _next_request(self) -> Request | None:
        is_idle = False
        try:
            while True:
                try:
                    return self._requests.get(True, _TIDY_SECONDS if is_idle else _IDLE_SECONDS)
                except queue.Empty:
                    if self._released or self.process.poll() is not None:
                        return Future(), "", ()
                if self._spins and not is_idle:
                    self._tell("suspend")
                is_idle = True
        finally:
            if self._spins and is_idle:
                self._tell("resume")

    def _tell(self, action: str) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                getattr(psutil.Process(self.process.pid), action)()

    def _exchange(self, function: str, arguments: Sequence[Any]) -> Any:
        """Proxies are made on this thread, so even the results of an interrupted call are freed."""
        if hasattr(sleeping_wait, function):
            return super()._exchange(function, arguments)
        released = [self._released.popleft() for _ in range(len(self._released))]
        message = function, _by_number(arguments), released
        return self._with_proxies(super()._exchange("serve", message))

    def _with_proxies(self, result: Any) -> Any:
        if type(result) is list:
            return list(map(self._with_proxies, result))
        if type(result) is not dict:
            return result
        proxy = Proxy(**result)
        weakref.finalize(proxy, self._released.append, proxy.number)
        return proxy


def _by_number(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return list(map(_by_number, argument))
    return {"number": argument.number} if type(argument) is Proxy else argument
