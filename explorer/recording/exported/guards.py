"""Checks that a call has the types and the sizes that a .pt2 program was exported for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from explorer.errors import GuardError, Mismatch
from explorer.recording import torch_private
from explorer.recording.exported import formulas


class _Size(NamedTuple):
    """One of a call's sizes, and the formula that it must equal."""

    what: str
    formula: str
    actual: Any


def require(holds: Any, what: str, expected: Any, actual: Any) -> None:
    if not holds:
        raise GuardError(
            f"The program was exported with {what} as {expected}, and this call has "
            f"{actual!s:.80}. Pass such inputs, or export it again, with dynamic_shapes= for sizes "
            "that vary.",
            [Mismatch("size", what, expected, actual)],
        )


class Guards:
    def __init__(self, program: Any) -> None:
        graph = program["graph_module"]["graph"]
        self._types, self._integers = graph["tensor_values"], graph["sym_int_values"]
        self._ranges, self._code = program["range_constraints"], program.get("guards_code", ())

    def check(self, inputs: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        """Raises GuardError unless the call fits. `inputs` has the graph's tensors and dynamic
        integers by name, and `arguments` has the call's."""
        sizes = [x for name, given in inputs.items() for x in self._sizes(name, given)]
        variables: dict[str, Any] = {"L": arguments}
        for size in sorted(sizes, key=lambda x: not x.formula.startswith("Symbol")):
            self._bind(size, variables)
        for what, formula, actual in sizes:
            expected = formulas.evaluate(formula, variables)
            require(expected == actual, what, expected, actual)
        for guard in self._code:
            require(formulas.evaluate(guard, variables), guard, True, False)

    def _sizes(self, name: str, given: Any) -> list[_Size]:
        if name in self._integers:
            require(isinstance(given, int | torch.SymInt), name, "an integer", given)
            return [_Size(name, _formula(self._integers[name]), given)]
        meta = self._types[name]
        wanted = torch_private.exported_codes()["as_scalar_type"][meta["dtype"]], len(meta["sizes"])
        came = (given.dtype, given.dim()) if torch.is_tensor(given) else given
        require(came == wanted, f"the dtype and rank of {name}", wanted, came)
        return [
            _Size(f"dimension {dim} of {name}", _formula(size), given.shape[dim])
            for dim, size in enumerate(meta["sizes"])
        ]

    def _bind(self, size: _Size, variables: dict[str, Any]) -> None:
        """Solves a size such as n, 2*n or n + 1 for its symbol, unless that is known."""
        what, formula, actual = size
        symbol, step, start = formulas.linear_form(formula) or (None, 1, 0)
        if symbol is None or symbol in variables:
            return
        if step != 1:
            multiple = f"a multiple of {step}" + (f", plus {start % step}" if start % step else "")
            require(actual % step == start % step, what, multiple, actual)
        variables[symbol] = actual - start if step == 1 else (actual - start) // step
        bounds = self._ranges.get(symbol, {})
        low, high = bounds.get("min_val") or 0, bounds.get("max_val")
        least = start + step * (low if low > 2 else 0)  # PyTorch writes 2 for "no lower bound"
        require(least <= 0 or actual >= least, what, f"at least {least}", actual)
        if high is not None:
            require(actual <= start + step * high, what, f"at most {start + step * high}", actual)


def _formula(size: Any) -> str:
    return size["as_expr"]["expr_str"] if "as_expr" in size else str(size["as_int"])
