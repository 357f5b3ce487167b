"""What one pass changed."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field

from explorer.compiler.text_diff import Diff, unified

# Dumps of a pass in mid-pipeline need not verify, and are too many to parse, so lines are counted.
_MLIR_OP = re.compile(r'^ *(?:%[\w$.:, %-]+ = |"?\w+\.[\w.]+|(?:return|module|call)\b)', re.M)
_INSTRUCTION = re.compile(r"^(?:\d+B)?[ \t]+(?!successors:|liveins:|fi#|cp#)[^\s;]", re.M)


@dataclass(frozen=True, eq=False)
class Pass:
    """One pass, with the functions or the module that it changed."""

    name: str
    changes: list[tuple[str, str]] = field(default_factory=list)  # texts before and after
    _is_mlir: bool = True

    @property
    def before(self) -> str:
        return "\n".join(before for before, _ in self.changes)

    @property
    def after(self) -> str:
        return "\n".join(after for _, after in self.changes)

    @functools.cached_property
    def diff(self) -> Diff:
        return Diff("\n".join(filter(None, (unified(*change) for change in self.changes))))

    @functools.cached_property
    def ops_before(self) -> int:
        return _count(self.before, self._is_mlir)

    @functools.cached_property
    def ops_after(self) -> int:
        return _count(self.after, self._is_mlir)

    @property
    def op_change(self) -> int:
        return self.ops_after - self.ops_before

    def __repr__(self) -> str:
        return f"{self.name}: {self.op_change:+} ops\n{self.diff}"

    def _repr_html_(self) -> str:
        return Diff(f"@@ {self!r}")._repr_html_()


def _count(text: str, is_mlir: bool) -> int:
    return len((_MLIR_OP if is_mlir else _INSTRUCTION).findall(text))
