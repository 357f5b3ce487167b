"""Charts, drawn by Matplotlib: rooflines, memory, buffers' lifetimes, and the times of variants."""

from __future__ import annotations

import contextlib
import html
import io
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from explorer.analysis.tables import amount
from explorer.graph.text import printable
from explorer.pictures import MATPLOTLIB_LOCK, SvgPicture, themed_image

WIDTH, _ROOFLINE_SIZE, _NARROW_SIZE = 540, (612, 315), (400, 340)  # points
_LETTERS, _NARROW_LETTERS = 40, 25  # of a name in a legend, which has two columns when narrow
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's
_MARKERS = "os^Dvp"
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

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        data, metadata = super()._repr_mimebundle_()
        width = metadata["image/png"]["width"]
        page = themed_image(data["image/svg+xml"].encode(), "image/svg+xml", width, self.title)
        return {**data, "text/html": page}, metadata


class Point(NamedTuple):
    hint: str
    flops: int
    bytes: int
    seconds: float


class KernelGroup(NamedTuple):
    """Points that share one entry in a roofline's legend."""

    label: str
    points: Sequence[Point]


def roofline(
    title: str,
    series: Mapping[str, Sequence[KernelGroup]],
    roofs: Mapping[str, tuple[float, float]],
    narrow: bool = False,
) -> Plot:
    """Each series is a program, with its slowest kernels first; only those are in the legend.
    Each roof is a peak in FLOP/s and a bandwidth in bytes per second. A `narrow` plot has its
    legend below it."""
    from matplotlib.colors import to_rgba

    groups = [group for own in series.values() for group in own]
    longest = max(sum(x.seconds for x in group.points) for group in groups)
    intensities = [x.flops / x.bytes for group in groups for x in group.points]
    intensities += [peak / rate * scale for peak, rate in roofs.values() for scale in (1 / 4, 4)]
    low, high, hints = min(intensities) / 2, max(intensities) * 2, list[str]()
    named = max(len(COLOURS) // len(series), 1)
    with _axes(*(_NARROW_SIZE if narrow else _ROOFLINE_SIZE)) as axes:
        for (name, (peak, rate)), dashes in zip(roofs.items(), itertools.cycle(("-", "--", ":"))):
            text = f"{name and f'{name}: '}{amount(rate, 'B/s')}, {amount(peak, 'FLOP/s')}"
            corners = [low, peak / rate, high], [low * rate, peak, peak]
            axes.loglog(*corners, f"k{dashes}", linewidth=1.2, label=printable(text))
        for number, (name, own) in enumerate(series.items()):
            for rank, (label, points) in enumerate(own):
                is_named, seconds = rank < named, sum(x.seconds for x in points)
                colour = COLOURS[(number if len(series) > 1 else rank) % len(COLOURS)]
                colour = colour if is_named or len(series) > 1 else "grey"
                letters = _NARROW_LETTERS if narrow else _LETTERS
                what, where = (_shortened(x, letters) for x in label.partition("\n")[::2])
                place = ", ".join(filter(None, (_shortened(name), where, amount(seconds, "s"))))
                legend = f"{what}\n{place}".lstrip("_")
                for point in points:
                    axes.scatter(
                        point.flops / point.bytes,
                        point.flops / point.seconds,
                        s=16 + 170 * seconds / longest,
                        marker=_MARKERS[rank] if is_named else "o",
                        facecolors=to_rgba(colour, 0.3 / len(points) ** 0.5),
                        edgecolors=to_rgba(colour, 1 if is_named else 0.45),
                        linewidths=1.2 if is_named else 0.7,
                        zorder=3 + is_named + rank / len(own),
                        label=legend if is_named and point is points[0] else None,
                        gid=f"mark{len(hints)}",
                    )
                    hints.append(f"{name} {point.hint}: {amount(point.seconds, 's')}".strip())
        axes.set(xlim=(low, high), xlabel="Arithmetic intensity (FLOPs per byte)", ylabel="FLOP/s")
        axes.set_ylim(top=1.25 * axes.get_ylim()[1])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter(lambda value, _: amount(value))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_formatter("")
        slope, note = max(rate for _, rate in roofs.values()), "A marker's size shows time."
        if any(x.bytes / x.seconds > 1.05 * slope for group in groups for x in group.points):
            note += "\nAbove the slope, data comes from a cache."
        if narrow:
            below = {"loc": "outside lower left", "ncols": 2, "bbox_to_anchor": None}
            key = _legend(axes.figure, title=note.replace("\n", " "), **below)
        else:
            key = _legend(axes, title=note, labelspacing=0.8)
        for marker in key.legend_handles[len(roofs) :]:
            marker.set_sizes([50])
        return _plot(axes, title, hints)


def memory(
    title: str, name: str, sizes: Sequence[int], parts: Mapping[str, Sequence[int]],
    capacity: float | None,
) -> Plot:  # fmt: skip
    """Stacks the parts of the memory, in bytes, against the dynamic size that has this name."""
    totals = [sum(each) for each in zip(*parts.values(), strict=True)]
    top = 1.12 * max(*totals, capacity or 0)
    pairs = zip(parts.items(), COLOURS, strict=True)
    visible = [(label, own, colour) for (label, own), colour in pairs if any(own)]
    with _axes() as axes:
        labels = [f"{x}: {_span(own[0], own[-1])}" for x, own, _ in visible]
        _, layers, colours = zip(*visible, strict=True)
        axes.stackplot(sizes, *layers, labels=labels, colors=colours, alpha=0.85)
        total = f"total: {_span(totals[0], totals[-1])}"
        axes.plot(sizes, totals, "k.-", linewidth=1, label=total, clip_on=False)
        if capacity:
            label = f"capacity: {amount(capacity, 'B')}"
            axes.axhline(capacity, color="k", linestyle="--", linewidth=1, label=label)
        axes.set(xlim=(sizes[0], sizes[-1]), ylim=(0, top), xlabel=printable(name))
        axes.locator_params("x", integer=True, nbins=5)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter(lambda value, _: amount(value, "B"))
        _legend(axes, reverse=True)
        return _plot(axes, title, ())


def _span(first: int, last: int) -> str:
    return " to ".join(dict.fromkeys(amount(x, "B") for x in (first, last)))


def _shortened(text: str, most: int = _LETTERS) -> str:
    """Cuts out the middle, since both ends of a module's path tell most."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 3]}…{text[-2 * most // 3 :]}"


def _legend(owner: Any, **look: Any) -> Any:
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
    return owner.legend(**place | look, frameon=False, fontsize=8.5, title_fontsize=8.5)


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
    """Yields a figure of a size in points, untouched by pyplot and by the user's own style."""
    from matplotlib import style
    from matplotlib.figure import Figure

    # The viewer's fonts draw the text, so a glyph that Matplotlib's font lacks is no loss.
    with (
        MATPLOTLIB_LOCK,
        style.context(["default", _STYLE]),
        warnings.catch_warnings(action="ignore"),
    ):
        yield Figure((size[0] / 72, size[1] / 72), layout="constrained")


@contextlib.contextmanager
def _axes(width: int = WIDTH, height: int = 315) -> Iterator[Any]:
    with figure((width, height)) as page:
        yield page.subplots()


def _plot(axes: Any, title: str, hints: Sequence[str]) -> Plot:
    axes.set_title(printable(title), fontweight="bold")
    return plot(axes.figure, title, hints)


def plot(page: Any, title: str, hints: Sequence[str] = ()) -> Plot:
    """Returns the figure as SVG, in which each mark shows its hint under the pointer."""
    file, (width, height) = io.StringIO(), page.get_size_inches() * 72
    page.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
    svg = re.sub(
        r'<g id="mark(\d+)">',
        lambda mark: f"<g><title>{html.escape(printable(hints[int(mark[1])]))}</title>",
        file.getvalue(),
    )
    return Plot(svg[svg.index("<svg") :], round(width), round(height), title)
