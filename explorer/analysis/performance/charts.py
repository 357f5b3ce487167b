"""Charts, drawn by Matplotlib: a roofline, the lifetimes of buffers, and the times of variants."""

from __future__ import annotations

import contextlib
import html
import io
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from explorer.analysis.tables import amount
from explorer.graph.text import printable
from explorer.pictures import SvgPicture

WIDTH = 540  # points
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "explorer",  # the same chart has the same bytes
    "text.parse_math": False,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "grid.color": "#e3e6ea",
}


@dataclass(frozen=True, eq=False, repr=False)
class Plot(SvgPicture):
    """A chart. It shows itself in a notebook, and `save(path)` exports it."""

    title: str

    def __repr__(self) -> str:
        return f"<Plot: {self.title}>"


class Point(NamedTuple):
    label: str
    flops: int
    bytes: int
    seconds: float
    is_matmul: bool


def roofline(title: str, points: Sequence[Point], peak: float, bandwidth: float) -> Plot:
    """`peak` is in FLOP/s and `bandwidth` in bytes a second. The slowest points are named."""
    slowest, ridge = sorted(points, key=lambda point: -point.seconds), peak / bandwidth
    intensities = [ridge / 4, ridge * 4, *(point.flops / point.bytes for point in points)]
    low, high = min(intensities) / 2, max(intensities) * 2
    with _axes() as axes:
        roofs = f"{amount(bandwidth, 'B/s')}, {amount(peak, 'FLOP/s')}"
        axes.loglog([low, ridge, high], [low * bandwidth, peak, peak], "k", label=roofs)
        for index, point in enumerate(slowest):
            label = textwrap.fill(printable(point.label), 24, break_long_words=False)
            axes.scatter(
                point.flops / point.bytes,
                point.flops / point.seconds,
                s=20 + 160 * point.seconds / slowest[0].seconds,
                marker="o" if point.is_matmul else "s",
                color=COLOURS[index] if index < len(COLOURS) else "grey",
                alpha=0.7,
                label=label.lstrip("_") if index < len(COLOURS) else None,
                gid=f"mark{index}",
            )
        axes.set(xlim=(low, high), xlabel="Arithmetic intensity (FLOPs per byte)", ylabel="FLOP/s")
        for axis, text in ((axes.xaxis, "{x:g}"), (axes.yaxis, lambda value, _: amount(value))):
            axis.set_major_formatter(text)
            axis.set_minor_formatter("")
        key = "Size shows time. Circles are\nproducts and convolutions."
        axes.legend(title=key, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
        return _plot(axes, title, [f"{x.label}: {amount(x.seconds, 's')}" for x in slowest])


def lifetimes(bars: Sequence[tuple[int, int, int, Sequence[str]]]) -> Plot:
    """Each bar is a buffer: its first and last dispatch, its bytes and lines of text."""
    placed: list[tuple[int, int, int, int, Sequence[str]]] = []
    for first, last, size, label in sorted(bars, key=lambda bar: -bar[2]):
        offset = 0
        for low, high in sorted((p[2], p[3]) for p in placed if p[0] <= last and first <= p[1]):
            offset = max(offset, high) if offset + size > low else offset
        placed.append((first, last, offset, offset + size, label))
    count, top = max(p[1] for p in placed) + 1, max(p[3] for p in placed)
    with _axes() as axes:
        for index, (first, last, low, high, label) in enumerate(placed):
            look = {"facecolor": "#b3d5e8", "edgecolor": COLOURS[0], "gid": f"mark{index}"}
            axes.fill_between([first - 0.5, last + 0.5], low, high, **look)
            letters, rows = 75 * (last - first + 1) / count, int(18 * (high - low) / top)
            lines = "\n".join([printable(line) for line in label if len(line) < letters][:rows])
            axes.text((first + last) / 2, (low + high) / 2, lines, ha="center", va="center")
        axes.set(xlim=(-0.5, count - 0.5), ylim=(0, top), xlabel="Dispatch")
        axes.locator_params("x", integer=True)
        axes.yaxis.set_major_formatter(lambda value, _: amount(value, "B"))
        hints = [", ".join(bar[-1]) for bar in placed]
        return _plot(axes, "Temporary buffers, packed largest first", hints)


def times(title: str, bars: Sequence[tuple[str, float]]) -> Plot:
    """Each bar is a label and its seconds. The shortest stands out."""
    labels, seconds = [printable(label) for label, _ in bars], [x for _, x in bars]
    with figure((WIDTH, 70 + 16 * len(bars))) as page:
        axes, colours = page.subplots(), [COLOURS[x == min(seconds)] for x in seconds]
        drawn = axes.barh(range(len(bars)), seconds, color=colours)
        axes.bar_label(drawn, [amount(x, "s") for x in seconds], padding=3, size=9)
        axes.set_yticks(range(len(bars)), labels, size=9)
        axes.set(xlim=(0, max(seconds) * 1.15), ylim=(len(bars) - 0.4, -0.6), xlabel="Warm time")
        axes.xaxis.set_major_formatter(lambda value, _: amount(value, "s"))
        axes.grid(False, axis="y")
        return _plot(axes, title, ())


@contextlib.contextmanager
def figure(size: tuple[float, float]) -> Iterator[Any]:
    """Without pyplot, and whatever style the user's own plots have. The size is in points."""
    from matplotlib import style
    from matplotlib.figure import Figure

    # The viewer's fonts draw the text, so a glyph that Matplotlib's font lacks is no loss.
    with style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        yield Figure((size[0] / 72, size[1] / 72), layout="constrained")


@contextlib.contextmanager
def _axes() -> Iterator[Any]:
    with figure((WIDTH, 315)) as page:
        yield page.subplots()


def _plot(axes: Any, title: str, hints: Sequence[str]) -> Plot:
    axes.set_title(printable(title), fontweight="bold")
    return plot(axes.figure, title, hints)


def plot(page: Any, title: str, hints: Sequence[str] = ()) -> Plot:
    """Each mark shows its hint under the pointer."""
    file, (width, height) = io.StringIO(), page.get_size_inches() * 72
    page.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
    svg = re.sub(
        r'<g id="mark(\d+)">',
        lambda mark: f"<g><title>{html.escape(printable(hints[int(mark[1])]))}</title>",
        file.getvalue(),
    )
    return Plot(svg[svg.index("<svg") :], round(width), round(height), title)
