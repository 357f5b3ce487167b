"""A long-lived child process, in which the functions of some Python files are called."""

from __future__ import annotations

import json
import os
import pickle
import queue
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, Self

from explorer.processes.child import Child, ChildFailed
from explorer.processes.waiting import wait

Request = tuple[Future[Any], str, Sequence[Any]]  # for the reply; a function; its arguments

_MAIN = Path(__file__).with_name("worker_main.py")


class Worker:
    """A child that serves the functions of some files, each loaded without its package, so that it
    starts without PyTorch. One thread does all the I/O, so an interrupt never splits a message."""

    def __init__(
        self,
        file: str | Path | list[str],
        env: Mapping[str, str] | None = None,
        stderr: int | None = DEVNULL,
    ) -> None:
        files = json.dumps(file if isinstance(file, list) else [str(file)])
        command = [sys.executable, "-P", _MAIN, files, *filter(None, sys.path)]
        self._child = Child(list(map(str, command)), stderr=stderr, env=env)
        self.process = self._child.process
        self.calls = 0
        self._parent = os.getpid()
        self._status: int | None = None  # once it has ended
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._talk, name="explorer worker", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._status is None and self._parent == os.getpid()

    def call(self, function: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Calls a function in the child. Raises `RuntimeError` with its error, or `ChildFailed`.

        With a `timeout`, whatever cuts the wait short also ends the worker. With none, the call
        cannot be cancelled, and after an interrupt it is left to finish.
        """
        reply: Future[Any] = Future()
        self.calls += 1
        self._requests.put((reply, function, arguments))
        if not self.is_alive:  # asked only now, since a request that came in time is answered
            raise ChildFailed("", self._status or 1)
        try:
            return wait(reply, timeout)
        finally:
            if timeout is not None and not reply.done():
                self.close()

    def close(self) -> None:
        self._child.kill()
        self._requests.put(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _next_request(self) -> Request | None:
        return self._requests.get()

    def _exchange(self, function: str, arguments: Sequence[Any]) -> Any:
        pickle.dump((function, arguments), self.process.stdin, pickle.HIGHEST_PROTOCOL)
        self.process.stdin.flush()
        result, error = pickle.load(self.process.stdout)
        if error:
            raise RuntimeError(error)
        return result

    def _talk(self) -> None:
        request = None
        try:
            with self._child:
                try:
                    while request := self._next_request():
                        self._answer(*request)
                        request = None  # which would keep its arguments alive
                except (EOFError, OSError, pickle.UnpicklingError):
                    self.process.wait()  # for its own status, before it is killed
        finally:
            self._status = self.process.returncode or 1
            self._requests.put(request)
            while not self._requests.empty():
                if unanswered := self._requests.get():
                    unanswered[0].set_exception(ChildFailed("", self._status))

    def _answer(self, reply: Future[Any], function: str, arguments: Sequence[Any]) -> None:
        try:
            reply.set_result(self._exchange(function, arguments))
        except RuntimeError as error:
            reply.set_exception(error)
