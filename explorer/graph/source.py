"""Where an op came from: the Python line, the modules around it, the phase of training."""

from __future__ import annotations

import linecache
import os
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

Phase = Literal["forward", "backward", "optimizer"]


@dataclass(frozen=True)
class Frame:
    """One line of the user's call stack. `code` is kept because a cell can be edited later."""

    file: str
    line: int
    function: str = ""
    code: str = ""
    cell: str = ""  # "In[3]" for a notebook cell, whose file name is meaningless
    # Whether this process ran the line. If not, `file` is only a claim, and must not be read.
    is_witnessed: bool = field(default=False, compare=False)

    @classmethod
    def witnessed(cls, file: str, line: int, function: str = "", code: str = "") -> Frame:
        """Returns the frame of a line that this process has run, with its text from the file."""
        code = code or linecache.getline(file, line)
        return cls(file, line, function, code.strip(), _cell_of(file), is_witnessed=True)

    @classmethod
    def claimed(cls, file: str, line: int, function: str = "", code: str = "") -> Frame:
        """Returns the frame of a line that a model's file names. It has no text but `code`."""
        return cls(file, line, function, code.strip(), _cell_of(file))

    @property
    def is_in_library(self) -> bool:
        return "site-packages" in self.file or "dist-packages" in self.file

    def is_in(self, file: str | os.PathLike[str]) -> bool:
        """Returns whether this is a line of `file`: a cell's name, a path, or the end of one."""
        name, own = os.fspath(file), PurePath(self.file)
        if name in (self.cell, self.file) or self.file.endswith(os.sep + name):
            return True
        # A saved program keeps no folders, and only numbers the files that share a name.
        kept = own.name if own.parent.name.isdigit() else self.file
        return not own.is_absolute() and name.endswith(os.sep + kept)

    @property
    def place(self) -> str:
        """A short name for the line that reveals no local path."""
        return f"{self.cell or PurePath(self.file).name}:{self.line}"


def _cell_of(file: str) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(file) if shell else None
    return cell[1] if cell else ""


@dataclass(frozen=True)
class Scope:
    """One module that was running."""

    path: str  # "layer1.0.conv1"; empty for the model itself
    kind: str  # "Conv2d"
    settings: str = ""  # the module's extra_repr()
    call: int = 0  # differs between two calls of the module that follow each other


@dataclass(frozen=True)
class Source:
    """The origin of an op. A backward op has the source of its forward op, in another phase."""

    stack: tuple[Frame, ...] = ()  # outermost first, without PyTorch's frames and ours
    scopes: tuple[Scope, ...] = ()  # outermost first
    phase: Phase = "forward"

    @property
    def file(self) -> str:
        return self.stack[-1].file if self.stack else ""

    @property
    def line(self) -> int:
        return self.stack[-1].line if self.stack else 0

    @property
    def code(self) -> str:
        return self.stack[-1].code if self.stack else ""

    @property
    def module(self) -> str:
        return self.scopes[-1].path if self.scopes else ""

    @property
    def place(self) -> str:
        return self.stack[-1].place if self.stack else "unknown line"

    def __str__(self) -> str:
        return f"{self.place} in {self.module}" if self.module else self.place

    def __repr__(self) -> str:
        return f"<Source {self}>"

    def warn(self, message: str, category: type[Warning]) -> None:
        """Issues a warning at this line. Python prints the line, unless the name is in brackets."""
        is_claimed = self.stack and not self.stack[-1].is_witnessed
        file = f"<{self.file}>" if is_claimed else self.file
        warnings.warn_explicit(message, category, file, self.line)

    def excerpt(self) -> str:
        """Formats the line as a traceback does. Inside a library, the user's line comes first."""
        own = [frame for frame in self.stack if not frame.is_in_library]
        lines = []
        for frame in dict.fromkeys((*own[-1:], *self.stack[-1:])):
            where = f"Cell {frame.cell}" if frame.cell else f'File "{frame.file}"'
            lines.append(f"  {where}, line {frame.line}, in {frame.function}".removesuffix(", in "))
            if frame.code:
                lines.append(f"    {frame.code}")
        if self.module:
            lines.append(f"  in module {self.module} ({self.scopes[-1].kind})")
        return "\n".join(lines)


class Argument(NamedTuple):
    """A tensor that was passed to a module's `forward`."""

    name: str
    type: Any
