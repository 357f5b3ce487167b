"""Reports running out of memory, with the size that was requested and the user's line."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from explorer.errors import OutOfMemoryError
from explorer.graph import Op, Sizes, Source, TensorType
from explorer.recording.provenance import Provenance

# PyTorch, IREE, Vulkan and LLVM have no exception class for it, only these messages.
_EXHAUSTED = re.compile(
    r"can't allocate memory|bad_alloc|RESOURCE_EXHAUSTED|OUT_OF_\w+_MEMORY|ERROR: out of memory"
)
_ASKED = re.compile(r"(?:tried to allocate|allocation size) (\d+)")
_UNITS = ((10**12, "TB"), (10**9, "GB"), (10**6, "MB"), (10**3, "kB"))


def is_out_of_memory(error: object) -> bool:
    """Whether an exception, or a tool's output, reports a failed allocation."""
    if isinstance(error, OutOfMemoryError):
        return False  # it has been explained already
    return isinstance(error, MemoryError) or bool(_EXHAUSTED.search(str(error)))


def raise_if_out_of_memory(
    error: Exception,
    types: Iterable[TensorType] = (),
    source: Source | None = None,
    place: str = "the host",
) -> None:
    """Reports a failed allocation for tensors of these types, at `source` or the user's line."""
    if not is_out_of_memory(error):
        return
    asked = _ASKED.search(str(error))
    words = f"Out of memory on {place}" + (f", asking for {_size(int(asked[1]))}" if asked else "")
    if largest := max((x for x in types if x.is_static), key=_bytes, default=None):
        words += f". The largest tensor is {described(largest)}"
    elif not asked and str(error):
        words += f" ({error})"
    raise OutOfMemoryError(
        f"{words}:\n{(source or Provenance().locate()).excerpt()}\n"
        "Use smaller inputs or a smaller dtype, or free some memory."
    ) from error


def largest_result(ops: Sequence[Op], sizes: Sizes) -> tuple[TensorType, Op]:
    """Returns the type of the largest result, and the first op that produces it."""
    made = ((value.type.resolved(sizes), op) for op in ops for value in op.results)
    return max(made, key=lambda pair: _bytes(pair[0]))


def described(type: TensorType) -> str:
    return f"{type} ({_size(_bytes(type))})"


def _bytes(type: TensorType) -> int:
    return int(type.numel) * type.dtype.itemsize


def _size(count: int) -> str:
    scale, unit = next((x for x in _UNITS if count >= x[0]), (1, "bytes"))
    return f"{count / scale:,.1f} {unit}".replace(".0 ", " ")
