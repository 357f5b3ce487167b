"""The errors and warnings that users catch. Narrower ones are defined where they are raised."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple


class ExplorerError(Exception):
    """Base of every error that explorer raises on purpose."""


def first_line(error: BaseException) -> str:
    """Returns the start of an error's message, to be quoted in another message."""
    return str(error).strip().partition("\n")[0].rstrip(":")[:300] or type(error).__name__


class Mismatch(NamedTuple):
    """One way in which a call differs from the traced one."""

    kind: Literal["type", "constant", "structure", "aliasing", "size", "value", "state"]
    path: str  # of an argument, such as "batch['ids']"; empty if no argument is at fault
    expected: Any
    actual: Any


class GuardError(ExplorerError):
    """A call differs from the traced one in a way that the program cannot serve.

    `mismatches` says how, and `source` is the line that the guard stands for, if there is one.
    """

    def __init__(
        self, message: str, mismatches: Iterable[Mismatch] = (), source: Any = None
    ) -> None:
        super().__init__(message)
        self.mismatches, self.source = tuple(mismatches), source


class CompileError(ExplorerError):
    """The compiler rejected a graph, crashed or ran out of time."""


class _NoTraceback:
    def _render_traceback_(self) -> list[str]:
        """Shows only the message in IPython. Python's frames would hide the line that it quotes."""
        return [f"{type(self).__name__}: {self}"]


class MlirError(_NoTraceback, CompileError):
    """MLIR that does not parse or verify. `line` and `column` count from 1; 0 is unknown."""

    def __init__(self, message: str, line: int = 0, column: int = 0) -> None:
        super().__init__(message)
        self.line, self.column = line, column


class ScheduleError(_NoTraceback, CompileError):
    """A step of a schedule cannot apply. `step` is its name, and `line` its line in a script."""

    def __init__(self, message: str, step: str = "", line: int = 0) -> None:
        super().__init__(message)
        self.step, self.line = step, line


class PassError(CompileError):
    """A user's pass or rewrite is malformed, has raised, or has made an invalid graph."""


class KernelError(_NoTraceback, CompileError):
    """A kernel in Python cannot be compiled. `line` is the line at fault, or 0."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


class SimulationError(_NoTraceback, ExplorerError):
    """A simulated kernel has a mistake, such as a race, or is too large to simulate."""


class DeviceError(ExplorerError):
    """A device is unknown, cannot be opened, or failed while running."""


class OutOfMemoryError(DeviceError, MemoryError, RuntimeError):
    """The host or a device had no room for a tensor. Eager raises RuntimeError."""


class OutOfRangeError(ExplorerError, IndexError, RuntimeError):
    """An index was out of range. Eager raises IndexError or RuntimeError, depending on the op."""


class InvalidValueError(ExplorerError, RuntimeError):
    """An op met a value that eager refuses too, such as an integer divisor of zero."""


class Cancelled(ExplorerError):
    """The work was stopped at the user's request."""


class FallbackWarning(UserWarning):
    """An op runs in eager PyTorch on the host, not on the chosen device."""
