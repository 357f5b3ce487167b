"""Every error and warning that explorer raises on purpose."""


class ExplorerError(Exception):
    """Base of every error that explorer raises on purpose."""


class GuardError(ExplorerError):
    """A call differs from the traced one in a way that the program cannot serve."""


class CompileError(ExplorerError):
    """The compiler rejected a graph, crashed or ran out of time."""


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
