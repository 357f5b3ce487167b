"""What the browser and the kernel say to each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

FigureSettings = Mapping[str, Any]  # as `draw()` takes them
DocumentKey = Sequence[Any]  # the kind of a document, then its arguments


class Draft(TypedDict):
    id: str  # new with each change
    basis: str
    stage: str
    text: str | None
    pipeline: str


# Requests. One arrives as its action and a list of its fields.


class GetDocument(NamedTuple):
    key: DocumentKey


class Export(NamedTuple):
    format: str
    stage: str
    theme: str
    options: FigureSettings


class TryEdit(NamedTuple):
    stage: str
    text: str | None
    pipeline: str
    runs: bool


class TryVariant(NamedTuple):
    """As they were typed."""

    target: str
    flags: str
    schedule: str


class TryExample(NamedTuple):
    target: str


class ShowVariant(NamedTuple):
    number: int


class RemoveSteering(NamedTuple):
    pass


class DrawEdit(NamedTuple):
    """The graph before and after one step of a change."""

    theme: str
    stage: str
    text: str | None
    pipeline: str
    step: int


class DrawPass(NamedTuple):
    theme: str
    stage: str
    kernel: str
    step: int


class Choose(NamedTuple):
    """Comes before a run, since a browser holds traits back while the kernel is busy."""

    device: str
    optimize: bool
    drafts: Sequence[Draft]
    function: str
    disable: Sequence[str]


class RunOn(NamedTuple):
    devices: Sequence[str]


class Cancel(NamedTuple):
    pass


class Rename(NamedTuple):
    position: int
    name: str


class Retrace(NamedTuple):
    inputs: Sequence[Sequence[str]]  # a shape and a dtype for each tensor, as they were typed
    mode: str


class SetInputs(NamedTuple):
    inputs: Sequence[Sequence[str]]  # a shape and values for each argument, as they were typed


class OpenStep(NamedTuple):
    number: int | None


Immediate = Choose | Cancel | Rename | OpenStep  # these are served at once, and in order
Drawing = Export | DrawEdit | DrawPass
Steer = TryVariant | TryExample | ShowVariant | RemoveSteering
Request = Immediate | Drawing | Steer | GetDocument | TryEdit | RunOn | Retrace | SetInputs
ACTIONS = {kind.__name__: kind for kind in Request.__args__}  # type: ignore[attr-defined]


# Replies and traits


class Problem(TypedDict):
    message: str
    details: NotRequired[str]
    line: NotRequired[int | None]
    isCancellation: NotRequired[bool]
    isStale: NotRequired[bool]  # a new trace is the remedy
    stamp: NotRequired[Mapping[str, str]]


class Link(TypedDict, total=False):
    """What a line, a node or a row stands for. A selection is one too."""

    label: str
    handles: list[int]
    inputs: list[int]  # by position
    place: str
    own: list[int]  # the handles of ops that a source line makes itself
    selects: list[int]  # in place of `handles`, on a click: the lines of a kernel, without its call


class TextDocument(TypedDict):
    lines: list[str]
    links: dict[int, Link]  # by the index of a line
    language: str
    purpose: NotRequired[str]
    command: NotRequired[str]
    canLower: NotRequired[bool]
    numbers: NotRequired[list[int]]
    kinds: NotRequired[dict[int, str]]
    start: NotRequired[int]


class GraphDocument(TypedDict):
    svg: str
    name: str
    smallestFont: float
    advice: str
    parts: list[Mapping[str, object]]
    options: FigureSettings
    call: str  # of the widget's `draw`, as Python
    compact: NotRequired[GraphDocument]


class Agreement(TypedDict):
    ok: bool
    summary: str
    detail: str
    handles: list[int]
    isStale: NotRequired[bool]
    isWarning: NotRequired[bool]  # the two agree, but on NaNs


class RunCard(TypedDict):
    device: str
    description: str
    options: list[str]  # such as "plain IR" and "edited linalg"
    times: dict[str, float | None]
    outputs: list[dict[str, str]]
    printed: str
    notes: list[str]
    failures: dict[str, str]
    agreement: Agreement | None


class Results(TypedDict, total=False):
    runs: list[RunCard]
    comparison: Agreement | None
    stamp: Mapping[str, str]


Document = Mapping[str, Any]  # any of these, or a table whose only reader is one view
