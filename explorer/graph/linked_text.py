"""Text whose lines are linked to recorded ops and to graph inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field


@dataclass
class LinkedText:
    lines: list[str] = field(default_factory=list)
    handles: list[tuple[int, ...]] = field(default_factory=list)  # for each line
    # The names of the inputs that each line declares or uses, by line index.
    parameters: dict[int, tuple[str, ...]] = field(default_factory=dict)

    def add(self, *lines: str, handles: Iterable[int] = (), parameter: str | None = None) -> None:
        if parameter is not None:
            self.parameters[len(self.lines)] = (parameter,)
        self.lines += lines
        self.handles += [tuple(handles)] * len(lines)

    def extend(self, other: LinkedText) -> None:
        self.parameters |= {len(self.lines) + i: names for i, names in other.parameters.items()}
        self.lines += other.lines
        self.handles += other.handles

    def lines_of(self, handles: Collection[int], parameter: str | None = None) -> list[int]:
        """Returns the 1-based numbers of the lines linked to these handles or to the parameter."""
        return [
            index + 1
            for index, own in enumerate(self.handles)
            if any(x in handles for x in own) or parameter in self.parameters.get(index, ())
        ]

    def __str__(self) -> str:
        return "\n".join(self.lines)
