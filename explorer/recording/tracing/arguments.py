"""The arguments of a traced call, and the check that a later call is of the same kind."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from explorer.errors import ExplorerError, GuardError, Mismatch
from explorer.graph import Source, TensorType, exact
from explorer.recording import torch_private
from explorer.recording.geometry import Geometry
from explorer.recording.shapes.dense import is_dense, require_dense
from explorer.recording.state import private_copy
from explorer.recording.state.accessors import ATOMS
from explorer.recording.structure import (
    Container,
    Slot,
    by_path,
    description,
    flatten,
    frozen,
    is_plain_data,
    unflatten,
)

_PRIMITIVES = (bool, int, float, complex, str, bytes, type(None))

_Problem = tuple[Mismatch, str]  # a mismatch and its message


@dataclass(frozen=True, eq=False)
class Dynamic:
    """An example input, some of whose sizes may differ from call to call."""

    example: torch.Tensor
    dims: tuple[int, ...]
    container: object = None  # equal sizes on one axis of its tensors share a symbol
    names: Mapping[int, str] = field(default_factory=dict)  # by dimension


def dynamic(example: Any, /, *dims: int, **named: int) -> Any:
    """Marks dimensions of an input to `trace` as free, so that one program serves all sizes.

    In a container, such as a key-value cache, it marks each tensor that has those dimensions.
    `dynamic(x, B=0, T=1)` also names the sizes for figures. Sizes of one name must be equal.
    """
    dims = (*dims, *named.values())
    if is_array(example):
        return _marked(example, dims, getattr(example, "container", None), named)
    arrays: list[Any] = []
    structure, container = flatten(example, is_array, arrays), object()
    if not arrays:
        raise ExplorerError(
            f"dynamic() takes a tensor or a container of them, and this {type(example).__name__} "
            "holds none. A cache has its tensors once the model has been called with it."
        )
    fitting = [x for x in arrays if _has_dims(as_tensor(x), dims)] or arrays
    marked = {id(x): _marked(x, dims, container, named) for x in fitting}
    return unflatten(structure, [marked.get(id(x), x) for x in arrays])


def _has_dims(tensor: torch.Tensor, dims: Sequence[Any]) -> bool:
    return bool(dims) and all(type(d) is int and -tensor.dim() <= d < tensor.dim() for d in dims)


def _marked(
    example: Any, dims: Sequence[int], container: object, named: Mapping[str, int]
) -> Dynamic:
    earlier = example if isinstance(example, Dynamic) else Dynamic(example, ())
    dims, names = (*earlier.dims, *dims), dict(earlier.names)
    tensor = as_tensor(example)
    rank = tensor.dim()
    if not _has_dims(tensor, dims):
        raise ExplorerError(
            f"dynamic() needs dimensions of {TensorType.of(tensor)}, and was given {list(dims)}. "
            "For a free batch size, write explorer.dynamic(x, 0)."
        )
    if any(tensor.shape[dim] == 0 for dim in dims):
        raise ExplorerError("A dynamic dimension needs an example size of at least 1.")
    for name, dim in named.items():
        if (first := names.setdefault(dim % rank, name)) != name:
            raise ExplorerError(
                f"dynamic() names dimension {dim} both {first} and {name}. Keep one."
            )
    return Dynamic(tensor, tuple(sorted({dim % rank for dim in dims})), container, names)


def is_array(thing: object) -> bool:
    if isinstance(thing, numpy.ndarray):
        return thing.dtype.kind in "biufc"
    return type(thing) not in ATOMS and isinstance(thing, (torch.Tensor, Dynamic))


def as_tensor(array: Any) -> torch.Tensor:
    """Converts to a tensor that shares memory where possible, so that writes reach the caller."""
    if isinstance(array, Dynamic):
        return array.example
    if isinstance(array, torch.Tensor):
        return require_dense(array)
    if not (array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0):
        array = numpy.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def positional_names(model: Any) -> tuple[str, ...]:
    has_forward = isinstance(model, torch.nn.Module) and "__signature__" not in vars(model)
    function = model.forward if has_forward else model
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


def named(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments by name, so that `f(x)` and `f(x=x)` are the same call."""
    labels = itertools.chain(names, (f"input{i}" for i in itertools.count(len(names))))
    arguments = dict(zip(labels, args, strict=False))
    if twice := arguments.keys() & kwargs.keys():
        raise TypeError(f"got multiple values for argument {min(twice)!r}")
    return arguments | dict(kwargs)


def overlap(a: torch.Tensor, b: torch.Tensor) -> int | None:
    """Returns the byte offset from `a` to `b` if their memory may overlap, or else None."""
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    return b_start - a_start if a_start < b_end and b_start < a_end else None


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    geometry, size = Geometry.of(tensor), tensor.dtype.itemsize
    if tensor.device.type == "cpu" and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        base = tensor.untyped_storage().data_ptr()
    else:  # no address: give each storage a range of its own
        base = torch_private.storage_identity(tensor) << 64
    return base + geometry.offset * size, base + geometry.span * size


def same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b:
        return True
    first, second = (Geometry.of(tensor)._replace(offset=0) for tensor in (a, b))
    return overlap(a, b) == 0 and first == second


def sharing(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> dict[int, Any]:
    """Returns the layout of each `written` tensor, and how it overlaps the other tensors."""
    return {
        i: (
            tensors[i].is_contiguous(),
            [
                (j, distance, tensors[i].stride(), other.stride())
                for j, other in enumerate(tensors)
                if j != i and (distance := overlap(tensors[i], other)) is not None
            ],
        )
        for i in written
    }


def layout_of(tensor: torch.Tensor) -> str:
    """Describes a tensor's memory layout, in words that hold at any size."""
    geometry = Geometry.of(tensor)._replace(offset=0)
    if tensor.is_contiguous():
        return "contiguous"
    if geometry.memory_order() is None:
        return f"with the strides {geometry.strides}"
    return f"with its dimensions in the order {geometry.permuted_order()}"


@dataclass
class Signature:
    """What a call must look like. Its tensors become the first inputs of the graph, in order."""

    positional: tuple[str, ...] = ()
    expected: dict[str, Any] = field(default_factory=dict)  # by path; slots index `types`
    types: list[TensorType] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    sharing: dict[int, Any] = field(default_factory=dict)
    pinned: dict[int, torch.Tensor] = field(default_factory=dict)
    layouts: list[str] = field(default_factory=list)  # of each tensor, if values depend on them
    source: Source = field(default_factory=Source)
    _attributes: dict[str, Any] = field(default_factory=dict)
    _by_value: set[str] = field(default_factory=set)

    def expect(self, path: str, part: Any, by_value: bool = False) -> None:
        """Adds an expected argument. One that calls may change or replace is matched `by_value`."""
        self.expected[path] = private_copy(part) if by_value else frozen(part)
        self._attributes[path] = _settings(part)
        if by_value:
            self._by_value.add(path)

    @functools.cached_property
    def key(self) -> Hashable:
        """A hashable key. Signatures with equal keys admit the same calls."""

        def key_of(part: Any) -> Hashable:
            if isinstance(part, Slot):
                return part.index, self.types[part.index]
            if isinstance(part, Container):
                return part.type, part.keys
            return type(part), exact(part) if isinstance(part, _PRIMITIVES) else id(part)

        parts = tuple((path, key_of(part)) for path, part in self.expected.items())
        pinned = tuple((index, id(tensor)) for index, tensor in self.pinned.items())
        return self.positional, parts, pinned, repr((self._attributes, self.sharing, self.layouts))

    def match(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[torch.Tensor], dict[Any, int]]:
        """Returns the call's tensors and the symbols' sizes, or raises GuardError."""
        if not kwargs and self._is_plain and self._matches_exactly(args):
            return list(args), {}
        arrays: list[Any] = []
        given: dict[str, Any] = {}
        for name, argument in named(self.positional, args, kwargs).items():
            given.update(by_path(flatten(argument, is_array, arrays), name))
        for path in self.expected.keys() - given.keys():
            owner = given.get(path.removesuffix(".grad"))
            if isinstance(owner, Slot):
                gradient = as_tensor(arrays[owner.index]).grad
                given[path] = flatten(gradient, is_array, arrays)
        tensors: dict[int, torch.Tensor] = {}
        sizes: dict[Any, int] = {}
        problems: list[_Problem] = []
        for path in self.expected | given:
            if problems and any(path.startswith((f"{x.path}[", f"{x.path}.")) for x, _ in problems):
                continue
            if path not in given:
                wanted = self._describe(self.expected[path])
                missing = Mismatch("structure", path, wanted, None)
                problems.append((missing, f"expected {_shown(wanted)}, got nothing"))
            elif path not in self.expected:
                extra = Mismatch("structure", path, None, self._describe(given[path], arrays))
                problems.append((extra, "was not passed when the model was traced"))
            elif problem := self._compare(path, given[path], arrays, tensors, sizes):
                problems.append(problem)
        ordered = [tensors[i] for i in range(len(self.types))] if not problems else []
        if problems := problems or list(self._compare_memory(ordered)):
            listed = "\n".join(f"  {mismatch.path}: {words}" for mismatch, words in problems)
            raise GuardError(
                f"This call differs from the one traced at {self.source.place}:\n{listed}\n"
                "Trace again with these arguments. To leave a size free, pass "
                "explorer.dynamic(x, dim) to trace.",
                (mismatch for mismatch, _ in problems),
                self.source,
            )
        return ordered, sizes

    def in_own_dtypes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Returns the args and kwargs with each float tensor cast to the expected dtype."""

        def converted(name: str, argument: Any) -> Any:
            arrays: list[Any] = []
            structure, is_changed = flatten(argument, is_array, arrays), False
            for path, part in by_path(structure, name):
                if isinstance(part, Slot) and isinstance(slot := self.expected.get(path), Slot):
                    tensor, dtype = as_tensor(arrays[part.index]), self.types[slot.index].dtype
                    if (
                        tensor.dtype != dtype
                        and tensor.is_floating_point()
                        and dtype.is_floating_point
                    ):
                        arrays[part.index], is_changed = tensor.to(dtype), True
            return unflatten(structure, arrays) if is_changed else argument

        return (), {k: converted(k, x) for k, x in named(self.positional, args, kwargs).items()}

    @functools.cached_property
    def _is_plain(self) -> bool:
        """Whether the traced call had only distinct positional tensors, and wrote to none."""
        names = list(named(self.positional, self.types, {}))
        slots = {name: Slot(index) for index, name in enumerate(names)}
        is_flat = list(self.expected) == names and all(
            type(x) is Slot for x in self.expected.values()
        )
        depends_on_memory = self.sharing or self.pinned or self.layouts
        return is_flat and self.expected == slots and not depends_on_memory

    def _matches_exactly(self, args: Sequence[Any]) -> bool:
        types = [isinstance(x, torch.Tensor) and is_dense(x) and (x.shape, x.dtype) for x in args]
        return types == self.types

    def _compare(
        self,
        path: str,
        part: Any,
        arrays: Sequence[Any],
        tensors: dict[int, torch.Tensor],
        sizes: dict[Any, int],
    ) -> _Problem | None:
        expected = self.expected[path]
        if part is expected and type(part) in ATOMS:
            return None
        tensor = as_tensor(arrays[part.index]) if isinstance(part, Slot) else None
        if isinstance(expected, Slot):
            wanted = self.types[expected.index]
            tensor = _scalar_as(part, wanted) if tensor is None else tensor
            if tensor is not None and wanted.admits(tensor, sizes):
                if same_view(tensors.setdefault(expected.index, tensor), tensor):
                    return None
                twin = self.paths[expected.index]
                words = f"was the same tensor as {twin}, and now is not"
                return Mismatch("aliasing", path, twin, None), words
        elif _same_part(expected, part) or (
            path in self._by_value and type(part) is type(expected)
        ):
            before, now = self._attributes[path], _settings(part)
            for key in reversed(before | now):
                if before.get(key) != now.get(key):
                    words = f"its attributes have changed, such as {path}{key}"
                    old, new = {key: before.get(key)}, {key: now.get(key)}
                    return Mismatch("constant", path, old, new), words
            return None
        pair = self._describe(expected), self._describe(part, arrays)
        kinds = {type(x) for x in (expected, part)}
        kind: Any = "structure" if Container in kinds else "type" if Slot in kinds else "constant"
        return Mismatch(kind, path, *pair), "expected {}, got {}".format(*map(_shown, pair))

    def _compare_memory(self, tensors: Sequence[torch.Tensor]) -> Iterator[_Problem]:
        for i, now in sharing(tensors, list(self.sharing)).items():
            if now != self.sharing[i]:
                words = "is written to, and its strides or its overlap with other arguments"
                mismatch = Mismatch("aliasing", self.paths[i], self.sharing[i], now)
                yield mismatch, f"{words} have changed"
        for path, traced, tensor in zip(self.paths, self.layouts, tensors, strict=False):
            if (given := layout_of(tensor)) != traced:
                words = (
                    f"was traced {traced}, and is {given}. The model's values depend on that, "
                    "through as_strided or a resize"
                )
                yield Mismatch("aliasing", path, traced, given), words
        for i, tensor in self.pinned.items():
            if not same_view(tensor, tensors[i]):
                words = "is also reached by the model directly, so it must be the same tensor"
                yield Mismatch("aliasing", self.paths[i], tensor, tensors[i]), words

    def _describe(self, part: Any, arrays: Sequence[Any] | None = None) -> Any:
        """Describes a part of the traced call or, given its `arrays`, of a new call."""
        if isinstance(part, Slot):
            return (
                TensorType.of(as_tensor(arrays[part.index])) if arrays else self.types[part.index]
            )
        if isinstance(part, Container):
            return _Outline(f"a {part.type.__name__} with {', '.join(part.keys) or 'no items'}")
        return part


class _Outline(str):
    """The description of a container, which is printed without the quotes of a string."""


def _shown(part: Any) -> str:
    return str(part) if isinstance(part, TensorType | _Outline) else repr(part)[:80]


def _scalar_as(number: Any, type: TensorType) -> torch.Tensor | None:
    """Converts a Python number to a 0-d tensor of this type, or returns None if it does not fit."""
    number = number.item() if isinstance(number, numpy.generic) else number
    if type.shape or not isinstance(number, bool | int | float):
        return None
    try:
        tensor = torch.tensor(number, dtype=type.dtype)
    except (RuntimeError, OverflowError, ValueError):
        return None
    return tensor if type.dtype.is_floating_point or tensor.item() == number else None


def _same_part(a: Any, b: Any) -> bool:
    if isinstance(a, Container) and isinstance(b, Container):
        # A model's file may give only a namedtuple's fields, which any class may then have.
        is_alike = a.type is b.type or (
            hasattr(a.type, "is_stand_in") and hasattr(b.type, "_fields")
        )
        return is_alike and a.keys == b.keys
    return a is b or (type(a) is type(b) and bool(numpy.all(exact(a) == exact(b))))


def _settings(part: Any) -> dict[str, Any]:
    """Returns the mutable attributes of an object such as a config, to detect later changes."""
    if type(part) in ATOMS or isinstance(part, (Slot, Container)):
        return {}
    if is_plain_data(part):
        return description(part)
    attributes = getattr(part, "__dict__", {})
    return {f".{key}": exact(x) for key, x in attributes.items() if type(x) in _PRIMITIVES}
