"""Reads ATen's schemas: how an op aliases, what it writes, and its functional variant."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from explorer.graph import leaves, map_leaves
from explorer.recording.torch_private import OpOverload, is_composite, op_name, overloads, schema


class Role(enum.Enum):
    COMPOSITE = enum.auto()
    FOREACH = enum.auto()
    VIEW = enum.auto()
    VIEW_IN_PLACE = enum.auto()
    WRITE = enum.auto()
    READ = enum.auto()  # returns Python values that depend on the data
    PURE = enum.auto()


@functools.cache
def role(op: OpOverload) -> Role:
    returns = schema(op).returns
    if is_composite(op):
        return Role.COMPOSITE
    if op.name().startswith("aten::_foreach_"):
        return Role.FOREACH
    if torch.Tag.inplace_view in op.tags:
        return Role.VIEW_IN_PLACE
    if schema(op).is_mutable:
        return Role.WRITE
    if any(result.alias_info for result in returns):
        return Role.VIEW
    if returns and not any("Tensor" in str(result.type) for result in returns):
        return Role.READ
    return Role.PURE


def may_use_rng(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@functools.lru_cache(maxsize=4096)
def is_pointwise(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags


@functools.cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in schema(op).arguments if a.alias_info and a.alias_info.is_write)


@functools.cache
def out_arguments(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in schema(op).arguments if a.is_out)


@functools.cache
def parameters(op: OpOverload) -> tuple[tuple[str, str, bool, Any], ...]:
    """Returns each parameter's name, type, whether it is keyword-only, and default."""
    return tuple(
        (a.name, str(a.real_type), a.kwarg_only, map_leaves(lambda x: x, a.default_value))
        for a in schema(op).arguments
    )


def bind(op: OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every argument by name, in the schema's order, with defaults filled in."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, _, _, default) in enumerate(parameters(op))
    }


def per_axis(option: Any, rank: int) -> list[Any]:
    """Expands an argument such as `int[2] stride`, for which one number may stand."""
    listed = list(option) if isinstance(option, list | tuple) else [option]
    return listed * rank if len(listed) == 1 else listed


def without_outs(op: OpOverload, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in out_arguments(op)}


_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


@functools.cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """Returns the pure op that computes what `op` writes: `add` for `add_` and `add.out`."""
    name = schema(op).name.partition("::")[2]
    if name.startswith("__i"):
        name = "__" + name.removeprefix("__i")
    elif not name.endswith("__"):
        name = name.removesuffix("_")

    def inputs(candidate: OpOverload, ignoring: tuple[str, ...]) -> list[tuple[str, bool]]:
        kept = (p for p in parameters(candidate) if p[0] not in ignoring)
        return [(type_, keyword_only) for _, type_, keyword_only, _ in kept]

    written = written_arguments(op)
    if out_arguments(op) not in ((), written):
        return None
    own = [name for name, *_ in parameters(op)]
    options = tuple(o for o in _FACTORY_OPTIONS if o not in own) if out_arguments(op) else ()
    for candidate in overloads(op.namespace, name):
        if (
            not schema(candidate).is_mutable
            and len(schema(candidate).returns) == len(written)
            and inputs(candidate, options) == inputs(op, out_arguments(op))
        ):
            return candidate
    return None


@functools.cache
def in_place_functional_variant(op: OpOverload) -> OpOverload | None:
    """Returns the functional variant, if `op` only writes its first argument and returns it."""
    formal = schema(op)
    is_plain = written_arguments(op) == ("self",) and str(formal.arguments[0].type) == "Tensor"
    return functional_variant(op) if is_plain and len(formal.returns) == 1 else None


@functools.cache
def view_variant(op: OpOverload) -> OpOverload | None:
    """Returns the view op behind a copying or in-place one: `t` for `t_copy` and for `t_`."""
    name = schema(op).name.partition("::")[2].removesuffix("_").removesuffix("_copy")
    types = [type_ for _, type_, _, _ in parameters(op)]
    for candidate in overloads(op.namespace, name):
        if role(candidate) is Role.VIEW and [p[1] for p in parameters(candidate)] == types:
            return candidate
    return None


def is_random(op: OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    if not may_use_rng(op):
        return False
    arguments = bind(op, args, kwargs)
    return bool(arguments.get("dropout_p", True)) and bool(arguments.get("training", True))


@dataclass(frozen=True)
class OnCopies:
    """Functionalizes a mutating op by cloning. A call returns its results, then the clones."""

    op: OpOverload

    @property
    def name(self) -> str:
        return op_name(self.op)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        arguments = bind(self.op, args, kwargs)
        written = written_arguments(self.op)
        for name in written:
            arguments[name] = map_leaves(lambda t: t if t is None else t.clone(), arguments[name])
        positional = list(arguments.values())[: len(args)]
        results = self.op(*positional, **{name: arguments[name] for name in kwargs})
        copies = [t for name in written for t in leaves(arguments[name]) if t is not None]
        return (results, *copies)


@functools.cache
def is_factory(op: OpOverload) -> bool:
    return {"dtype", "device"} <= {name for name, *_ in parameters(op)}


def call_by_name(op: OpOverload, arguments: Mapping[str, Any]) -> Any:
    """Calls the op with arguments in the form that `bind` returns."""
    formal = parameters(op)
    args = [arguments[name] for name, _, keyword_only, _ in formal if not keyword_only]
    return op(
        *args, **{name: arguments[name] for name, _, keyword_only, _ in formal if keyword_only}
    )
