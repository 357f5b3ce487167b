"""Puts an `@explorer.kernel` in the place of an op, as `kernels=` asks."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from explorer.errors import KernelError, first_line
from explorer.graph import Op, Sizes, TensorType, Value, leaves, map_arguments, map_leaves, resolve
from explorer.language.calls import call_reference
from explorer.language.kernel import Kernel
from explorer.lowering.expansion import CannotLower
from explorer.recording import torch_private
from explorer.recording.shapes import schemas
from explorer.recording.shapes.symbols import Symbols


def call_in_place_of(
    kernel: Kernel, op: Op, needed: Collection[Value], symbols: Symbols | None
) -> Op:
    """Returns the kernel's call, with the op's first results. Raises `CannotLower` if it is unfit.

    The kernel takes the op's tensors in order, and any other argument that it has a name for.
    """
    given, own = schemas.bind(op.target, op.args, op.kwargs), kernel.signature.parameters
    inputs = tuple(x for x in given.values() if any(type(y) is Value for y in leaves(x)))
    others = {name: x for name, x in given.items() if not any(x is y for y in inputs)}
    named = {name: x for name, x in others.items() if name in own and x is not None}
    parameters = kernel.parameters | named
    types = map_leaves(lambda x: x.type if type(x) is Value else x, inputs)
    try:
        results, _ = kernel.result_types(types, parameters, symbols)
    except KernelError as error:
        raise CannotLower(first_line(error)) from None
    wanted = op.results[: len(results)]
    if results != tuple(x.type for x in wanted):
        ours, theirs = (", ".join(map(str, x)) for x in (results, (x.type for x in op.results)))
        raise CannotLower(f"its reference returns {ours}, and the op {theirs}")
    if any(result in needed for result in op.results[len(results) :]):
        raise CannotLower("it lacks a result that is used")
    count = sum(
        x.kind <= x.POSITIONAL_OR_KEYWORD and x.name not in parameters for x in own.values()
    )
    if count != len(inputs) + len(results):
        raise CannotLower(f"it takes {count - len(results)} tensors, and the op has {len(inputs)}")
    defaults = {name: default for name, _, _, default in schemas.parameters(op.target)}
    ignored = [f"{n}={x!r}" for n, x in others.items() if n not in named and x != defaults[n]]

    def reference(*tensors: Any) -> Any:
        return call_reference(kernel.definition, tensors, parameters)

    if ignored and not _agree(op, reference, inputs, symbols.examples if symbols else {}):
        raise CannotLower(
            f"the op has {', '.join(ignored)}, which the kernel does not take, and its reference "
            "computes something else. A parameter of that name would be given the value"
        )
    call = kernel.specialized(types, parameters, symbols)
    return Op(call.name, inputs, wanted, target=call, handles=op.handles, sources=op.sources)


def _agree(op: Op, reference: Callable[..., Any], inputs: tuple[Any, ...], sizes: Sizes) -> bool:
    """Returns whether the op and the reference give the same for random operands."""
    generator = torch.Generator().manual_seed(0)

    def example(type: TensorType) -> torch.Tensor:
        values = torch.randn(type.resolved(sizes).shape, generator=generator)
        return (values if type.dtype.is_floating_point else values > 0).to(type.dtype)

    def real(leaf: Any) -> Any:
        return tensors[leaf] if type(leaf) is Value else resolve(leaf, sizes)

    with torch_private.plain_eager():
        tensors = {value: example(value.type) for value in op.operands}
        args, kwargs = map_arguments(real, op.args, op.kwargs)
        try:
            both = reference(*map_leaves(real, inputs)), op.target(*args, **kwargs)
        except (RuntimeError, IndexError):
            return False
        pairs = zip(*([x] if torch.is_tensor(x) else x for x in both), strict=False)
        return all(_is_close(ours, theirs) for ours, theirs in pairs)


def _is_close(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not a.is_floating_point() or not a.numel():
        return torch.equal(a, b)
    tolerance = min(64 * torch.finfo(a.dtype).eps, 0.05)
    scale = b.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
