"""The inputs that a widget runs a program on, and how the user changes them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph import TensorType, resolve
from explorer.graph.types import dtype_label
from explorer.recording.structure import Container, Slot, by_path, flatten, unflatten
from explorer.recording.tracing import arguments
from explorer.recording.tracing.arguments import Dynamic
from explorer.recording.tracing.trace import Recording

DTYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "int8", "uint8", "bool")
_MOST_ELEMENTS = 2**28  # a slip of the finger should not use up the kernel's memory


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    is_made_up: bool = False

    def arrays(self, model: Any = None) -> list[tuple[str, Any]]:
        """Returns each input tensor, with the path by which the model reaches it."""
        found: list[Any] = []
        named = arguments.named(arguments.positional_names(model), self.args, self.kwargs)
        return [
            (path, found[part.index])
            for name, argument in named.items()
            for path, part in by_path(flatten(argument, arguments.is_array, found), name)
            if isinstance(part, Slot)
        ]

    def with_arrays(self, arrays: Sequence[Any]) -> Inputs:
        structure = flatten((self.args, dict(self.kwargs)), arguments.is_array, [])
        args, kwargs = unflatten(structure, arrays)
        return Inputs(args, kwargs, self.is_made_up)

    def describe(self, model: Any) -> list[dict[str, str]]:
        return [{"name": path, **_spelling(array)} for path, array in self.arrays(model)]

    def changed(self, model: Any, wanted: Sequence[Sequence[str]]) -> Inputs:
        """Returns the inputs at the `wanted` shapes and dtypes, as the user typed them."""
        pairs = zip(self.arrays(model), wanted, strict=True)
        return self.with_arrays([changed_array(path, array, *new) for (path, array), new in pairs])


def made_up_inputs(recording: Recording) -> Inputs | None:
    """Returns random floats and zero indices, for a computation that came without inputs."""
    signature = recording.signature
    if any(isinstance(part, Container) for part in signature.expected.values()):
        return None
    generator = torch.Generator().manual_seed(0)

    def example(type: TensorType) -> torch.Tensor:
        shape = [resolve(dim, recording.examples) for dim in type.shape]
        if type.dtype.is_floating_point:
            return torch.randn(shape, generator=generator).to(type.dtype)
        return torch.zeros(shape, dtype=type.dtype)

    tensors = [example(type) for type in signature.types]
    kwargs = {
        name: tensors[part.index] if isinstance(part, Slot) else part
        for name, part in signature.expected.items()
    }
    return Inputs((), kwargs, is_made_up=bool(tensors))


def _spelling(array: Any) -> dict[str, str]:
    tensor = arguments.as_tensor(array)
    free = array.dims if isinstance(array, Dynamic) else ()
    return {
        "shape": ", ".join(
            f"?{n}" if dim in free else str(n) for dim, n in enumerate(tensor.shape)
        ),
        "dtype": dtype_label(tensor.dtype),
    }


def changed_array(path: str, array: Any, shape: str, dtype: str) -> Any:
    if _spelling(array) == {"shape": shape, "dtype": dtype}:
        return array
    words = [word for word in re.split(r"[\s,x×]+", shape.strip(" ()[]")) if word]
    if not all(re.fullmatch(r"\??\d{1,10}", word, re.ASCII) for word in words):
        raise ExplorerError(f"The shape of {path} is a list of sizes, such as 8, 3: not {shape!r}.")
    sizes = [int(word.lstrip("?")) for word in words]
    example = arguments.as_tensor(array)
    type = TensorType(tuple(sizes), getattr(torch, dtype))
    if type.numel > max(_MOST_ELEMENTS, example.numel()) and not example.is_meta:
        raise ExplorerError(
            f"{path} would have {type.numel:,} elements. Make an input of that size in a cell."
        )
    free = [dim for dim, word in enumerate(words) if word.startswith("?")]
    tensor = example
    if type != TensorType.of(example):
        tensor = _resized(example.detach(), sizes).to(type.dtype)
        tensor.requires_grad_(example.requires_grad and tensor.is_floating_point())
    names = array.names.items() if isinstance(array, Dynamic) else ()
    named = {name: dim for dim, name in names if dim in free and len(sizes) == example.dim()}
    return arguments.dynamic(tensor, *free, **named) if free else tensor


def _resized(tensor: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """Resizes with the example's own values, so that token ids and masks stay valid."""
    if tensor.is_meta:
        return tensor.new_empty(sizes)
    tensor = tensor.cpu()
    if not tensor.numel():
        return tensor.new_zeros(sizes)
    if tensor.dim() != len(sizes):
        return _resized(tensor.flatten(), [torch.Size(sizes).numel()]).reshape(sizes)
    for dim in sorted(range(len(sizes)), key=lambda dim: sizes[dim] / tensor.shape[dim]):
        tensor = tensor.index_select(dim, torch.arange(sizes[dim]) % tensor.shape[dim])
    return tensor
