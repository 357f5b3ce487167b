"""A session that lives in a child process, as each Vulkan device's does.

A driver may crash, and brings libraries of its own: Mesa's LLVM and the one that `import mlir`
loads cannot share a process.
"""

from __future__ import annotations

import collections
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy

from explorer.children import Child
from explorer.errors import DeviceError
from explorer.runtime import session

_IDLE_SECONDS = 0.05
_TIDY_SECONDS = 1.0


@dataclass(eq=False)
class Remote:
    """Stands for one of IREE's objects in the child. Only a buffer view has a shape and a type."""

    number: int
    shape: Sequence[int] = ()
    element_type: int = 0


class RemoteSession:
    """It has the methods of `Session`.

    One thread does all the talking, so an interrupt never cuts a message in two.
    """

    def __init__(
        self, address: Sequence[str], environment: Mapping[str, str], spins: bool = False
    ) -> None:
        """A driver that `spins` while it waits, as lavapipe does, is stopped between uses."""
        self._process, self._spins = os.getpid(), spins
        self._ending = ""  # how the child ended
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._released: collections.deque[int] = collections.deque()
        threading.Thread(
            target=self._attend, args=(environment,), name="explorer device", daemon=True
        ).start()
        try:
            self.hal = self._ask("open", *address)
        except BaseException:
            self.close()
            raise

    @property
    def is_alive(self) -> bool:
        return not self._ending and self._process == os.getpid()

    def close(self) -> None:
        self._ending = self._ending or "was closed"
        self._requests.put((Future(), "", ()))

    def new_context(self) -> Remote:
        return self._ask("new_context")

    def register(self, context: Remote, module: bytes) -> Remote:
        return self._ask("register", context, module)

    def lookup(self, module: Remote, name: str) -> Remote:
        return self._ask("lookup", module, name)

    def invoke(self, context: Remote, function: Remote, inputs: Sequence[Any]) -> list[Any]:
        return self._ask("invoke", context, function, inputs)

    def upload(self, data: numpy.ndarray, shape: Sequence[int], element: int) -> Remote:
        return self._ask("upload", data, shape, element)

    def download(self, view: Remote, dtype: numpy.dtype) -> numpy.ndarray:
        return self._ask("download", view, dtype)

    def _ask(self, method: str, *arguments: Any) -> Any:
        if self._process != os.getpid():
            raise DeviceError(
                "This tensor is on a Vulkan device of the process that this one was forked from. "
                'Read it before the fork, or start workers with multiprocessing_context="spawn".'
            )
        reply: Future[Any] = Future()
        self._requests.put((reply, method, arguments))
        while not self._ending:
            try:
                return reply.result(_IDLE_SECONDS)
            except TimeoutError:
                continue
        raise DeviceError(
            f"The Vulkan driver {self._ending}, and the tensors that only it held are lost. "
            "The next call starts it afresh; if that fails too, choose another device."
        )

    def _attend(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                command = [sys.executable, "-P", session.__file__]
                child = Child(command, stdin=theirs.fileno(), env=environment)
        except OSError as error:
            self._ending = f"could not be started ({error})"
            return
        self.pid = child.pid
        with ours, child:
            try:
                self._converse(child, session.Channel(ours, _number_of, self._stand_in))
            except (EOFError, OSError, pickle.UnpicklingError):
                status = child.wait()
                self._ending = f"crashed ({signal.Signals(-status).name if status < 0 else status})"
            finally:
                self._ending = self._ending or "could not be reached"

    def _converse(self, child: Child, channel: session.Channel) -> None:
        is_idle = False
        while not self._ending:
            try:
                request = self._requests.get(timeout=_TIDY_SECONDS if is_idle else _IDLE_SECONDS)
            except queue.Empty:
                request = (Future(), "", ()) if self._released or child.poll() else None
            if self._spins and is_idle != (request is None):
                child.send_signal(signal.SIGCONT if is_idle else signal.SIGSTOP)
            is_idle = request is None
            if request:
                self._exchange(channel, *request)
            del request  # which would keep its buffers alive

    def _exchange(
        self, channel: session.Channel, reply: Future[Any], method: str, arguments: Sequence[Any]
    ) -> None:
        released = [self._released.popleft() for _ in range(len(self._released))]
        channel.send((method, arguments, released))
        result, error = channel.receive()
        if error:
            reply.set_exception(RuntimeError(error))
        else:
            reply.set_result(result)

    def _stand_in(self, description: tuple[Any, ...]) -> Remote:
        remote = Remote(*description)
        weakref.finalize(remote, self._released.append, remote.number)
        return remote


def _number_of(thing: Any) -> int | None:
    return thing.number if type(thing) is Remote else None
