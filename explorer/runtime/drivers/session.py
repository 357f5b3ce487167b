"""A device as IREE has opened it in one process.

A `Worker` runs this file to serve a `RemoteSession`. So it imports nothing of explorer or PyTorch,
which would take seconds.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import iree.runtime as iree
import numpy
from iree.runtime._binding import disable_leak_checker

# Buffers that are still alive when Python exits would be listed at length as leaks.
disable_leak_checker()

_TIMING_SECONDS, _MAX_TIMED_CALLS = 0.2, 1000
_CALLS_POOLED = 8  # kinds of call whose freed memory is kept, such as a forward and a backward pass
_DEVICE_LOCAL, _ANY_USE = int(iree.MemoryType.DEVICE_LOCAL), int(iree.BufferUsage.DEFAULT)


@functools.cache
def vm_instance() -> Any:
    return iree.VmInstance()


class Session:
    def __init__(self, driver: str, path: str = "", name: str = "") -> None:
        """Opens the device at `path`. Two drivers of one GPU share a path, so `name` must match."""
        self._driver, self._running, self.is_alive = driver, set[object](), True
        self._opened = opened = iree.get_driver(driver)
        self._is_pooled = driver.startswith("local-")
        self._pooled_calls = collections.deque[Any](maxlen=_CALLS_POOLED)
        if self._is_pooled:  # page faults on fresh memory would be a third of a training step
            self.hal = opened.create_default_device(allocators=["caching"])
            _keep_forever(self.hal)  # a buffer does not keep its pool alive, even as Python exits
            return
        if not path:
            self.hal = opened.create_default_device()
            return
        for listed in opened.query_available_devices():
            if listed["path"] == path and name in listed["name"]:
                self.hal = opened.create_device(listed)
                return
        raise RuntimeError("IREE does not list it")

    def after_fork(self) -> None:
        """Marks the session dead after a fork, if it had worker threads or a call in progress."""
        self.is_alive &= self._driver == "local-sync" and not self._running
        _keep_forever(self)  # closing it would wait for them

    def new_context(self) -> Any:
        context = iree.VmContext(vm_instance())
        context.register_modules([iree.create_hal_module(vm_instance(), self.hal)])
        return context

    def register(self, context: Any, module: Any) -> Any:
        """Adds a module, or its bytes, to a context, and returns the module."""
        if isinstance(module, bytes):
            module = iree.VmModule.copy_buffer(vm_instance(), module)
        context.register_modules([module])
        return module

    def lookup(self, module: Any, name: str) -> Any:
        return module.lookup_function(name)

    def invoke(self, context: Any, function: Any, inputs: Sequence[Any]) -> list[Any]:
        """Takes and returns buffer views and numbers. Any other result comes as its description."""
        arguments, results = iree.VmVariantList(len(inputs)), iree.VmVariantList(1)
        for argument in inputs:
            if isinstance(argument, float):
                arguments.push_float(argument)
            elif isinstance(argument, int):
                arguments.push_int(argument)
            else:
                arguments.push_ref(argument)
        if self._is_pooled:
            self._trim_pool_unless_repeated(function, inputs)
        self._running.add(token := object())
        try:
            with _as_batch_thread() if self._driver == "local-task" else contextlib.nullcontext():
                context.invoke(function, arguments, results)
        finally:
            self._running.remove(token)
        return [_unwrapped(results.get_variant(index)) for index in range(len(results))]

    def _trim_pool_unless_repeated(self, function: Any, inputs: Sequence[Any]) -> None:
        """Empties the pool before a new kind of call, since it reuses only equal sizes."""
        call = id(function), *[getattr(x, "byte_length", 0) for x in inputs]
        if call not in tuple(self._pooled_calls):  # another thread may append meanwhile
            self._pooled_calls.append(call)
            self.hal.allocator.trim()

    def seconds(self, context: Any, function: Any, inputs: Sequence[Any]) -> float:
        """Returns the median time of some calls, after one that warms up."""
        self.invoke(context, function, inputs)
        times: list[float] = []
        while sum(times) < _TIMING_SECONDS and len(times) < _MAX_TIMED_CALLS:
            started = time.perf_counter()
            self.invoke(context, function, inputs)
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def upload(self, data: numpy.ndarray, shape: Sequence[int], element: int) -> Any:
        """Copies a flat array of bytes to a new buffer view."""
        buffer = self.hal.allocator.allocate_buffer_copy(_DEVICE_LOCAL, _ANY_USE, self.hal, data)
        return iree.HalBufferView(buffer, list(shape), element)

    def download(self, view: Any, dtype: numpy.dtype) -> numpy.ndarray:
        """Returns a view's data as an array, which may alias the device's memory."""
        readable = view if self._driver.startswith("local-") else self._staged(view.get_buffer())
        return readable.map().asarray(view.shape, dtype)

    def _staged(self, source: Any) -> Any:
        """Copies to a host-visible buffer, as `DeviceArray.to_host` fails on Vulkan's alignment."""
        staging = self.hal.allocator.allocate_buffer(
            iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE,
            iree.BufferUsage.TRANSFER_TARGET | iree.BufferUsage.MAPPING_SCOPED,
            source.byte_length(),
        )
        done = self.hal.create_semaphore(0)
        self.hal.queue_copy(source, staging, [(done, 0)], [(done, 1)])
        done.wait(1)
        return staging


def _keep_forever(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@contextlib.contextmanager
def _as_batch_thread() -> Iterator[None]:
    """Makes this a SCHED_BATCH thread. Otherwise, on waking, it preempts the worker that woke it,
    and spins on that worker's core until the worker has finished."""
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    try:
        _schedule_as(os.SCHED_BATCH)
        yield
    finally:
        _schedule_as(os.SCHED_OTHER)


def _schedule_as(policy: int) -> None:
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        os.sched_setscheduler(0, policy, os.sched_param(0))


def _unwrapped(result: Any) -> Any:
    if isinstance(result, int | float):
        return result
    view = result.deref(iree.HalBufferView, True) if isinstance(result, iree.VmRef) else None
    return repr(result) if view is None else view


# In a child process, IREE's objects stay here, and the parent has dicts with their numbers.
_objects: dict[int, Any] = {}
_numbers = itertools.count()
_served: Session


def serve(method: str, arguments: list[Any], released: Sequence[int]) -> Any:
    """Frees some objects, and then calls a method of the session, if one is named."""
    global _served
    for number in released:
        del _objects[number]
    if method == "open":
        _served = Session(*arguments)
        return _kept(_served.hal)
    return _kept(getattr(_served, method)(*_looked_up(arguments))) if method else None


def _looked_up(argument: Any) -> Any:
    if type(argument) is list:
        return list(map(_looked_up, argument))
    return _objects[argument["number"]] if type(argument) is dict else argument


def _kept(result: Any) -> Any:
    if type(result) is list:
        return list(map(_kept, result))
    if not type(result).__module__.startswith("iree."):
        return result
    _objects[number := next(_numbers)] = result
    if isinstance(result, iree.HalBufferView):
        return {"number": number, "shape": result.shape, "element_type": int(result.element_type)}
    return {"number": number}
