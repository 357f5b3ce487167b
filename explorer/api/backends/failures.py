"""Reports a backend's failure at the line of the model that it is about."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from explorer.api.backends.nodes import MethodNode
from explorer.errors import ExplorerError

HANDLE_MARK = re.compile(r"<debug_handle>(\d+)")


class BackendError(ExplorerError):
    """A backend refused a graph, or failed while running it."""

    def __init__(
        self, message: str, node: MethodNode | None = None, handle: int | None = None
    ) -> None:
        super().__init__(message)
        self.source = node.source if node else None
        self.debug_handle = handle


@contextlib.contextmanager
def reported(failure: str, nodes: Sequence[MethodNode]) -> Iterator[None]:
    """Turns a backend's exception into a `BackendError`. `nodes` are indexed by debug handle.

    An exception blames a node by having it among its arguments, by its attribute `debug_handle`, or
    by a `<debug_handle>N` in its message or notes, as in an instruction that it quotes.
    """
    try:
        yield
    except Exception as error:
        node, handle = _blamed(error, nodes)
        said = [str(x) for x in error.args if not isinstance(x, MethodNode)]
        message = " ".join(said) if len(said) < len(error.args) else str(error)
        reason = ": ".join(filter(None, (type(error).__name__, message)))
        if node is None:
            raise BackendError(f"{failure}: {reason}") from error
        raise BackendError(
            f"{failure}, at {node.kind}: {reason}\n{node.source.excerpt()}", node, handle
        ) from error


def _blamed(error: Exception, nodes: Sequence[MethodNode]) -> tuple[MethodNode | None, int | None]:
    for node in error.args:
        if isinstance(node, MethodNode):
            return node, nodes.index(node) if node in nodes else None
    marked = HANDLE_MARK.search("\n".join([str(error), *getattr(error, "__notes__", ())]))
    handle = getattr(error, "debug_handle", int(marked[1]) if marked else None)
    is_known = isinstance(handle, int) and 0 <= handle < len(nodes)
    return (nodes[handle], handle) if is_known else (None, None)  # type: ignore[index]
