"""How MLIR spells types, names and constants."""

from __future__ import annotations

import functools
import math
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from explorer.graph import TensorType

ELEMENT_TYPES = {
    torch.bool: "i1",
    torch.uint8: "ui8",
    torch.uint16: "ui16",
    torch.uint32: "ui32",
    torch.uint64: "ui64",
    torch.int8: "si8",
    torch.int16: "si16",
    torch.int32: "si32",
    torch.int64: "si64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex32: "complex<f16>",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
}
DTYPES = {name: dtype for dtype, name in ELEMENT_TYPES.items()}
DTYPES |= {name[1:]: dtype for name, dtype in DTYPES.items() if name.startswith("si")}
DTYPES["index"] = torch.int64

# The torch dialect passes these as the integers that PyTorch's C++ enums give them.
_IN_ENUM_ORDER = "uint8 int8 int16 int32 int64 half float double chalf cfloat cdouble bool"
ENUM_CODES: dict[Any, int] = {
    **{getattr(torch, name): code for code, name in enumerate(_IN_ENUM_ORDER.split())},
    torch.bfloat16: 15,
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


_SHAPED = re.compile(
    r"(?:tensor|memref)<((?:[\d?]+x)*)(\w+(?:<\w+>)?)|!torch\.vtensor<\[(.*?)\],(\w+(?:<\w+>)?)"
)


class MlirType(NamedTuple):
    """An MLIR type in PyTorch's terms. A scalar has no shape, and a dynamic size is None."""

    text: str
    element: str
    shape: tuple[int | None, ...] | None

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(text: str) -> MlirType:
        if not (found := _SHAPED.match(text)):
            return MlirType(text, text, None)
        sizes = re.findall(r"[\d?]+", found[1] or found[3] or "")
        shape = tuple(None if size == "?" else int(size) for size in sizes)
        return MlirType(text, found[2] or found[4], shape)

    @property
    def dtype(self) -> torch.dtype | None:
        return DTYPES.get(self.element)

    @property
    def numel(self) -> int | None:
        sizes = [size for size in self.shape or () if size is not None]
        return math.prod(sizes) if len(sizes) == len(self.shape or ()) else None

    @property
    def bytes(self) -> int | None:
        return None if self.numel is None or not self.dtype else self.numel * self.dtype.itemsize

    def admits(self, shape: Sequence[Any]) -> bool:
        if self.shape is None or len(self.shape) != len(shape):
            return False
        return all(size in (None, n) for size, n in zip(self.shape, shape, strict=True))


def torch_type(type: TensorType) -> str:
    return f"!torch.vtensor<[{','.join(_dims(type))}],{ELEMENT_TYPES.get(type.dtype, 'unk')}>"


def builtin_type(type: TensorType) -> str:
    return f"tensor<{'x'.join([*_dims(type), signless(type.dtype)])}>"


def signless(dtype: torch.dtype) -> str:
    return ELEMENT_TYPES[dtype].lstrip("su")


def _dims(type: TensorType) -> list[str]:
    return [str(dim) if isinstance(dim, int) else "?" for dim in type.shape]


def quoted(text: str) -> str:
    def escaped(character: str) -> str:
        if character.isprintable() and character not in '"\\':
            return character
        return "".join(f"\\{byte:02X}" for byte in character.encode(errors="surrogatepass"))

    return f'"{"".join(map(escaped, text))}"'


def identifier(name: str) -> str:
    """Returns the closest valid SSA name. MLIR takes only ASCII, so a word in another script is
    spelled by its code points, which keeps it distinct."""
    name = re.sub(r"\b[^\W\x00-\u024f]+\b", lambda x: "".join(f"u{ord(c):x}" for c in x[0]), name)
    spelled = re.sub(r"[^A-Za-z0-9_.$]", "_", name)
    return spelled if re.match(r"[A-Za-z_]", spelled) else f"_{spelled}"


def float_literal(number: float, dtype: torch.dtype = torch.float64) -> str:
    if dtype == torch.float32 and abs(number) > torch.finfo(dtype).max:
        number = math.copysign(math.inf, number)
    if not math.isfinite(number):
        return "0x" + struct.pack(">d" if dtype == torch.float64 else ">f", number).hex().upper()
    mantissa, e, exponent = repr(number).partition("e")
    return f"{mantissa}{'' if '.' in mantissa else '.0'}{e}{exponent}"


_thread = threading.local()


def context() -> Any:
    """Returns this thread's context for IREE's MLIR bindings. Dialects load on demand."""
    if not hasattr(_thread, "context"):
        from iree.compiler import ir

        _thread.context = ir.Context(load_on_create_dialects=[])
        _thread.context.enable_multithreading(False)
        ir.Type.parse("!torch.int", _thread.context)  # so that it knows the torch dialect's ops
    return _thread.context


def parse(text: str) -> Any:
    """Returns the verified module, or raises `iree.compiler.ir.MLIRError`."""
    from iree.compiler import ir

    return ir.Module.parse(text, context())
