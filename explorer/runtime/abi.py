"""The signature of a function in any IREE module, and Python values converted to fit it."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from explorer.errors import ExplorerError
from explorer.graph import TensorType
from explorer.lowering.syntax import DTYPES, ELEMENT_TYPES, MlirType
from explorer.recording.tracing.arguments import as_tensor, is_array
from explorer.recording.tracing.tracer import real_values
from explorer.runtime.buffers import Buffer

# The letters of the VM's calling convention. A reference is most often a tensor.
_REGISTERS = {"i": "i32", "I": "i64", "f": "f32", "F": "f64", "r": "tensor"}
_DECLARED = re.compile(r"%([^\s:]+): ((?:[^\s,<)]+)(?:<(?:[^<>]|<[^<>]*>)*>)?)")


class Overflow(ExplorerError, OverflowError):
    """A number does not fit the type that a function takes."""


@dataclass(frozen=True)
class Port:
    """A parameter or a result."""

    name: str
    declared: MlirType
    register: str

    @property
    def is_tensor(self) -> bool:
        return self.register == "r"

    @property
    def type(self) -> str:
        return self.declared.text

    @property
    def element(self) -> str | None:
        return None if self.type in ("tensor", "!hal.buffer_view") else self.declared.element

    @property
    def dtype(self) -> torch.dtype | None:
        return self.declared.dtype

    def to_vm(self, value: Any) -> Buffer | int | float:
        if self.is_tensor:
            return Buffer(self._type_checked(self._as_tensor(value)))
        if is_array(value) and not value.shape:
            value = value.item()
        dtype = self.dtype or DTYPES[_REGISTERS[self.register]]
        if self.register == "i" and self.element == "index":
            dtype = torch.int32
        tensor = self._converted(value, dtype)
        if tensor.dim():
            raise self._mismatch(f"a {type(value).__name__}")
        if self.register in "fF":
            return float(tensor)
        return int(tensor.view(torch.int16) if dtype.is_floating_point else tensor)

    def from_vm(self, value: Any) -> Any:
        """Converts a result, dropping the undefined upper bits of a narrow number's register."""
        if self.is_tensor:
            return value.copy()
        if self.register != "i" or self.dtype is None or self.dtype == torch.int64:
            return value
        if self.dtype == torch.bool:
            return bool(value & 1)
        return torch.frombuffer(bytearray(struct.pack("<i", value)), dtype=self.dtype)[0].item()

    def _as_tensor(self, value: Any) -> torch.Tensor:
        if self.element and self.dtype is None:
            raise ExplorerError(
                f"{self.name} is a {self.type}, which cannot be passed from Python."
            )
        if isinstance(value, numpy.generic) and not self.element:
            value = numpy.asarray(value)
        if not is_array(value):
            return self._converted(value, self.dtype)
        if getattr(value, "is_meta", False):
            raise self._mismatch("a tensor on the meta device, which has no values")
        return real_values(as_tensor(value).detach())

    def _type_checked(self, tensor: torch.Tensor) -> torch.Tensor:
        """Checks a tensor's type, and never converts. A signless type takes either sign."""
        element = ELEMENT_TYPES.get(tensor.dtype)
        if element is None or element.startswith(("f8", "complex<f16")):
            raise self._mismatch(str(TensorType.of(tensor)))
        is_alike = tensor.dtype == self.dtype or element == f"u{self.element}"
        if self.declared.shape is not None and not (
            is_alike and self.declared.admits(tensor.shape)
        ):
            raise self._mismatch(str(TensorType.of(tensor)))
        return tensor if self.dtype is None else tensor.view(self.dtype)

    def _converted(self, value: Any, dtype: torch.dtype | None) -> torch.Tensor:
        """Converts a number, or nested lists of them, and raises if the dtype cannot hold one."""
        numbers = numpy.array(value.tolist() if is_array(value) else value, dtype=object)
        flat = [x.item() if isinstance(x, numpy.generic) else x for x in numbers.flat]
        if not all(isinstance(x, bool | int | float | complex) for x in flat):
            raise self._mismatch(f"a {type(value).__name__}")
        dtype = dtype or torch.tensor([type(x)() for x in flat]).dtype
        return torch.tensor([self._range_checked(x, dtype) for x in flat], dtype=dtype).view(
            numbers.shape
        )

    def _range_checked(self, number: Any, dtype: torch.dtype) -> Any:
        if isinstance(number, complex) and not dtype.is_complex:
            raise self._mismatch(repr(number))
        if dtype.is_floating_point or dtype.is_complex:
            high = torch.finfo(dtype).max
            low, parts = -high, [x for x in (number.real, number.imag) if abs(x) != math.inf]
        elif isinstance(number, float) and not number.is_integer():
            raise self._mismatch(f"{number!r}, which is not a whole number")
        else:
            limits = None if dtype == torch.bool else torch.iinfo(dtype)
            low, high = (limits.min, limits.max) if limits else (0, 1)
            number = int(number)
            parts = [number]
        if any(part < low or part > high for part in parts):
            raise Overflow(
                f"{self.name} is {self.type}, which {number!r} overflows: it holds {low} to {high}."
            )
        return float(number) if dtype.is_floating_point else number

    def _mismatch(self, got: str) -> ExplorerError:
        return ExplorerError(f"{self.name} must be {self.type}, and is {got}.")


def signature(function: Any) -> tuple[list[Port], list[Port]]:
    """Returns a VM function's parameters and results. Torch modules declare only their number."""
    # IREE's bindings give the calling convention nowhere but in the repr.
    convention = re.search(r"\(0(\w*?)_(\w*)\), reflection", repr(function))
    if convention is None or not set(convention[1] + convention[2]) <= {*_REGISTERS, "v"}:
        raise ExplorerError(f"{function.name} has a calling convention that Python cannot use.")
    declaration = function.reflection.get("iree.abi.declaration", "")
    taken, _, given = declaration.rpartition(") -> (")
    return _ports(convention[1], taken, "input"), _ports(convention[2], given, "output")


def _ports(registers: str, declaration: str, prefix: str) -> list[Port]:
    registers = registers.replace("v", "")
    declared = _DECLARED.findall(declaration)
    if len(declared) != len(registers):
        declared = [(f"{prefix}{i}", _REGISTERS[r]) for i, r in enumerate(registers)]
    pairs = zip(declared, registers, strict=True)
    return [Port(name, MlirType.parse(type), register) for (name, type), register in pairs]
