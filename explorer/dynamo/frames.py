"""What Dynamo knows of a graph's origin, as our sources, names and reasons."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import torch

from explorer.graph import Frame, Phase, Scope, Source
from explorer.graph.names import dotted, join_path
from explorer.recording import torch_private
from explorer.recording.provenance import Provenance, is_users_file, modules_of, user_frames
from explorer.steps.log import Cut

_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)(?=\[)")
_VARIABLE = re.compile(r"\b[LG]\['(\w+)'\]")
_GETATTR = re.compile(r"getattr\(([^()]*), ('[^']*')\)")


@dataclass(frozen=True)
class DynamoOrigin:
    inputs: tuple[str, ...]
    model: str  # the variable that paths start from
    scope: Scope
    callers: tuple[Frame, ...]
    cut: Cut
    changes: tuple[str, ...]  # why the graph is new
    lines: frozenset[tuple[str, int]]  # of the functions that Dynamo has traced, by file and number
    phase: Phase = "forward"

    @classmethod
    def of(cls, graph: torch.fx.GraphModule) -> DynamoOrigin:
        """Reads the frame that Dynamo is compiling, so it must be called from the backend."""
        frame, stack = torch_private.dynamo_frame(graph), Provenance().locate().stack
        callers = tuple([x for x in stack if not x.is_in_library][-1:])
        ends = (Frame.witnessed(x.filename, x.lineno, x.name) for x in frame.stack)
        end = Source((*callers, *(x for x in ends if is_users_file(x.file))))
        reason = _in_words(frame.break_reason)
        name, kind = frame.model or ("", None)
        changes = [f"a guard failed: {_in_words(x)}" for x in frame.failed_guards]
        return cls(
            tuple(frame.inputs),
            name,
            Scope("", kind.__name__ if kind else ""),
            callers,
            Cut("graph break" if reason else "return", end, reason),
            tuple(changes or ["the first graph from here"]),
            frozenset((x.co_filename, n) for x in frame.code for *_, n in x.co_lines()),
        )

    def of_backward(self) -> DynamoOrigin:
        changes = (f"the gradient of the graph that ends at {self.cut.source.place}",)
        cut = Cut("backward", self.cut.source)
        return replace(self, cut=cut, changes=changes, phase="backward")

    def source_of(self, node: torch.fx.Node) -> Source:
        stack = (*self.callers, *user_frames(node.stack_trace or "", self._frame))
        scopes = tuple(x for x in modules_of(node, self.scope, self._path) if x.kind)
        return Source(stack, scopes, self.phase)

    def _frame(self, file: str, line: int, function: str, code: str) -> Frame:
        """Makes a frame. One that Dynamo did not trace is an exported program's unproven claim."""
        make = Frame.witnessed if (file, line) in self.lines else Frame.claimed
        return make(file, line, function, code)

    def input(self, node: torch.fx.Node) -> tuple[str, bool]:
        """Returns a placeholder's name, and whether it is a weight."""
        if (found := torch_private.aot_input(node)) is None:
            return node.name.replace("tangents", "gradient"), False
        python = self.inputs[found[0]]
        is_weight = bool(re.search(r"\._(parameters|buffers)\[", python))
        return join_path(self._path(python), *found[1]), is_weight

    def _path(self, python: str) -> str:
        """Turns Dynamo's expression for a member into a path such as "fc.bias"."""
        while (plainer := _GETATTR.sub(r"\1[\2]", python)) != python:
            python = plainer
        variable, dot, rest = dotted(_plain(python)).partition(".")
        return rest if variable == self.model else variable + dot + rest


def _plain(python: str) -> str:
    return _VARIABLE.sub(r"\1", _MEMBER.sub("", python))


def _in_words(message: str) -> str:
    """Returns the first line of a Dynamo message, without its numbering and `L['x']` spellings."""
    if message.startswith("generic_jump"):
        return "Python branches on a tensor's value"
    line = re.sub(r"^\d+/\d+: ", "", message.strip().partition("\n")[0])
    return _plain(line.partition("  #")[0]).strip()
