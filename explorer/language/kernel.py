"""`@explorer.kernel`: a Python function that is compiled for a CPU or a GPU."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import cachetools
import torch

import explorer
from explorer.errors import ExplorerError, InvalidValueError, KernelError, OutOfRangeError
from explorer.graph import TensorType, exact, is_symbolic, leaves, map_leaves
from explorer.graph.names import did_you_mean
from explorer.language import calls, fx_calls, ir
from explorer.language.calls import KernelCall
from explorer.language.frontend import python
from explorer.language.frontend.specialization import Definition, Specialization, specialize
from explorer.language.outside_reads import outside_reads
from explorer.language.simulator.machine import WORK_LIMIT
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.ops.recorder import Recorder
from explorer.recording.ops.tensor import LazyTensor, recorder_of
from explorer.recording.shapes import inference
from explorer.recording.tracing.call import active_tracer

_calls: cachetools.LRUCache[Any, KernelCall] = cachetools.LRUCache(256)
_programs: cachetools.LRUCache[Any, Any] = cachetools.LRUCache(64)


def kernel(
    function: None = None,
    /,
    *,
    reference: Callable[..., Any] | None = None,
    grid: Any = 1,
    workgroup: Any = 1,
    checked: bool = True,
) -> Callable[[Callable[..., None]], Kernel]:
    """Compiles a function of the inputs, then the results, then compile-time parameters.

    `reference` computes the same in PyTorch. It gives the results' shapes and dtypes, the gradient,
    and what `verify` compares with. `grid` counts workgroups and `workgroup` the threads in each,
    along up to three axes; either may be a function of the inputs. `checked=False` leaves out the
    bounds checks and the zeroing of results.
    """
    if function is not None or not callable(reference):
        raise KernelError(
            "A kernel needs a reference: a PyTorch function of its inputs, which gives the shapes "
            "of its results. Write, for example, @explorer.kernel(reference=lambda x: x.sum(1), "
            "grid=lambda x: x.shape[0])."
        )

    def decorate(function: Callable[..., None]) -> Kernel:
        if not inspect.isfunction(function):
            raise KernelError(f"@explorer.kernel takes a function, not {function!r}.")
        groups, threads = (tuple(x) if isinstance(x, list) else x for x in (grid, workgroup))
        return Kernel(Definition(function, reference, groups, threads, bool(checked)))

    return decorate


class Kernel:
    """A function marked `@explorer.kernel`. Call it with its inputs to get its results."""

    __name__: str

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self.__signature__ = inspect.signature(self.__call__)  # the function's has the results too
        self.definition = definition
        self.signature = inspect.signature(definition.function)
        self._own = self.signature.parameters
        self.parameters = {
            x.name: x.default for x in self._own.values() if x.default is not x.empty
        }
        self.device: Any = None  # of direct calls
        self._key = fx_calls.register(self)

    def _with(self, **attributes: Any) -> Kernel:
        other = copy.copy(self)
        vars(other).update(attributes)
        other._key = fx_calls.register(other)
        return other

    def with_parameters(self, **parameters: Any) -> Kernel:
        """Returns the kernel with other defaults for its compile-time parameters."""
        return self._with(parameters=self.bind((), parameters)[1])

    def on(self, device: Any) -> Kernel:
        """Returns the kernel with a device for its direct calls. In a model, it runs where the
        model does."""
        return self._with(device=device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return fx_calls.call(self._key, *args, **kwargs)
        args, parameters = self.bind(args, kwargs)
        if calls.uses_references():
            return calls.call_reference(self.definition, args, parameters)
        return calls.differentiable(self.definition, self.run, args, parameters)

    def simulate(self, *args: Any, work_limit: float = WORK_LIMIT, **kwargs: Any) -> Any:
        """Interprets a call on the host, and checks and counts every access to memory."""
        args, parameters = self.bind(args, kwargs)
        if active_tracer() or any(getattr(x, "is_meta", False) for x in leaves(args)):
            raise ExplorerError(
                "simulate needs the values of its inputs, so call it on real tensors and outside "
                "any trace."
            )
        args = map_leaves(lambda x: x.detach().cpu() if torch.is_tensor(x) else x, args)
        types = map_leaves(lambda x: TensorType.of(x) if torch.is_tensor(x) else x, args)
        return explorer.Simulation(self.specialized(types, parameters), args, work_limit)

    def bind(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns a call's inputs, and its compile-time parameters with their defaults."""
        given = dict(kwargs)
        for name in list(self._own)[len(args) :]:
            if not isinstance(given.get(name), torch.Tensor):
                break
            args += (given.pop(name),)
        for name, value in given.items():
            if name not in self._own:
                near = did_you_mean(name, self._own)
                raise KernelError(f"The kernel {self.__name__} has no parameter {name}.{near}")
            if isinstance(value, torch.Tensor):
                raise KernelError(f"{name} is a tensor, so pass it to {self.__name__} by position.")
        for x in leaves(args):
            if not isinstance(
                x, torch.Tensor | torch.SymInt | int | float | str | torch.dtype | None
            ):
                raise KernelError(
                    f"The inputs of {self.__name__} are tensors and numbers, and one is a "
                    f"{type(x).__name__}. Convert an array with torch.as_tensor, and pass anything "
                    "else by keyword, as a compile-time parameter."
                )
        return args, self.parameters | given

    def specialized(
        self, args: tuple[Any, ...], parameters: Mapping[str, Any], symbols: Any = None
    ) -> KernelCall:
        """Compiles to kernel IR. `args` has a `TensorType` in the place of each tensor."""
        values = tuple(parameters.values())
        is_kept = python.is_immutable(values) and not symbols
        key = self.definition, *(map_leaves(exact, x) for x in (args, tuple(parameters), values))
        if is_kept and (kept := _calls.get(key)) and kept.is_current():
            return kept
        results, is_tuple = self.result_types(args, parameters, symbols)
        found = specialize(self.definition, args, results, parameters)
        fingerprint = ir.fingerprint(found.ir)
        reads = (*found.reads, *outside_reads(self.definition.reference))
        is_current = Specialization(found.ir, reads).is_current
        call = KernelCall(
            self.definition, parameters, found.ir, results, is_tuple, fingerprint, is_current
        )
        if is_kept:
            _calls[key] = call
        return call

    def result_types(
        self, args: tuple[Any, ...], parameters: Mapping[str, Any], symbols: Any
    ) -> tuple[tuple[TensorType, ...], bool]:
        def reference(*tensors: Any) -> Any:
            found = calls.call_reference(self.definition, tensors, parameters)
            each = found if isinstance(found, tuple | list) else [found]
            if not each or not all(isinstance(x, torch.Tensor) for x in each):
                raise TypeError(f"it returned a {type(found).__name__}, not one or more tensors")
            return found if isinstance(found, torch.Tensor) else tuple(found)

        described = map_leaves(
            lambda x: Geometry.contiguous(x) if isinstance(x, TensorType) else x, args
        )
        try:
            found = inference.promised(reference, described, symbols)
        except Exception as error:
            listed = ", ".join(map(str, args))
            raise KernelError(
                f"The reference of {self.__name__} cannot give the shapes of its results for "
                f"({listed}): {error}\nIt takes the kernel's inputs, and is run on shapes alone."
            ) from error
        return tuple(x.type for x in leaves(found)), type(found) is not Geometry

    def run(self, args: tuple[Any, ...], parameters: Mapping[str, Any]) -> Any:
        """Records a call if its tensors are lazy, and otherwise compiles and runs it."""
        lazy = (recorder_of(x) for x in leaves(args) if type(x) is LazyTensor)
        if recorder := next((x for x in lazy if x.is_open), None) or active_tracer():
            return self._record(recorder, args, parameters)
        if any(torch.is_tensor(x) and torch_private.is_batched(x) for x in leaves(args)):
            raise KernelError(f"torch.vmap cannot map {self.__name__}. Give its grid a batch axis.")
        types = map_leaves(lambda x: TensorType.of(x) if torch.is_tensor(x) else x, args)
        key = self.specialized(types, parameters), map_leaves(exact, types), self.device
        with torch_private.plain_eager():
            args = map_leaves(_as_own_input, args)
        if (program := _programs.get(key)) is None:
            computation = explorer.trace(self._with(parameters=parameters), *args)
            program = _programs[key] = computation.compile(self.device)
        try:
            return program(*args)
        except (OutOfRangeError, InvalidValueError) as error:
            # The program knows only the first call's line, and the traceback shows this one's.
            raise type(error)(str(error).partition(calls.CALLED_AT)[0]) from None

    def _record(self, recorder: Recorder, args: tuple[Any, ...], parameters: Any) -> Any:
        with recorder.recording(), torch_private.without_dispatch_modes():
            args = map_leaves(recorder.own, args)
            described = map_leaves(recorder.describe, args)
            types = map_leaves(lambda x: x.type if type(x) is Geometry else x, described)
            sizes = leaves(map_leaves(lambda x: getattr(x, "shape", x), types))
            symbols = recorder.symbols if any(map(is_symbolic, sizes)) else None
            for name, value in parameters.items():
                if isinstance(value, torch.SymInt | torch.SymFloat):
                    raise ExplorerError(
                        f"{name} is a compile-time parameter of {self.__name__}, and was given a "
                        "dynamic size. Read it from a tensor's shape inside the kernel."
                    )
            return self.specialized(types, parameters, symbols).record(recorder, args)

    def __deepcopy__(self, memo: Any) -> Kernel:
        return self

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.parameters.items())
        return f"<Kernel {self.__name__}{f': {listed}' if listed else ''}>"


def _as_own_input(x: Any) -> Any:
    """Returns a contiguous tensor that is a new object, so that one program serves every call."""
    return x.detach().contiguous() if isinstance(x, torch.Tensor) else x
