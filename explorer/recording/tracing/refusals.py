"""Adds the user's line to each error about something that cannot be recorded."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from explorer.errors import ExplorerError
from explorer.graph import Source
from explorer.recording.provenance import raised_at

# PyTorch's messages for what it can do with a real tensor, but not with a recorded one.
NO_MEMORY = re.compile("data is not allocated|invalid python storage|access data pointer of Tensor")
_NO_SUBCLASS = re.compile("already associated to a python object of type LazyTensor")
_PROBLEMS = {
    NO_MEMORY: "reaches into a tensor's memory, which a recorded tensor does not have",
    _NO_SUBCLASS: "turns a recorded tensor into a subclass of Tensor",
}
_HAS_A_LINE = re.compile(r'^  (File "|Cell ).*, line \d+', re.M)


@contextlib.contextmanager
def explained(source: Source | None = None) -> Iterator[None]:
    """Adds a line to errors raised inside: that of `source`, or the traceback's last."""
    try:
        yield
    except ExplorerError as error:
        line = (source or raised_at(error)).excerpt()
        if line and len(error.args) == 1 and not _HAS_A_LINE.search(str(error)):
            error.args = (f"{error}\n{line}",)
        raise
    except RuntimeError as error:
        for pattern, problem in _PROBLEMS.items():
            if pattern.search(str(error)):
                raise ExplorerError(
                    f"This line {problem}. Put it in a function marked @explorer.python_op, which "
                    f"is given real tensors.\n{(source or raised_at(error)).excerpt()}"
                ) from error
        raise
