"""Draws the lessons' pictures into notebooks/images.

They have no background, and their lines and loose text are a middle grey, so that one file suits
both of JupyterLab's themes.
"""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / "notebooks" / "images"
GREY, INK, PLAIN = "#7a7f87", "#1b1f24", "#eceef1"
BLUE, ORANGE, GREEN, PINK = TINTS = "#a9d3ee", "#f9cf8e", "#a6dfc9", "#eebbd7"
CELL = 28

Place = tuple[float, float]
Cells = Callable[[int, int], str]


class Picture:
    def __init__(self, width: int, height: int) -> None:
        self.width, self.height, self.parts = width, height, list[str]()

    def text(self, x: float, y: float, text: str, anchor: str = "middle", ink: str = GREY) -> None:
        lines = text.split("\n")
        for n, line in enumerate(lines):
            place = f'x="{x:g}" y="{y + 5 + 18 * n - 9 * (len(lines) - 1):g}"'
            look = f'text-anchor="{anchor}" fill="{ink}"'
            self.parts.append(f"<text {place} {look}>{html.escape(line)}</text>")

    def box(
        self, x: float, y: float, w: float, h: float, text: str = "", fill: str = PLAIN
    ) -> None:
        """With the fill "none" it is a dashed outline."""
        dashes = ' stroke-dasharray="4 3"' * (fill == "none")
        place = f'x="{x:g}" y="{y:g}" width="{w:g}" height="{h:g}"'
        self.parts.append(f'<rect {place} fill="{fill}" stroke="{GREY}"{dashes}/>')
        if text:
            self.text(x + w / 2, y + h / 2, text, ink=GREY if fill == "none" else INK)

    def arrow(self, start: Place, end: Place, ink: str = GREY) -> None:
        (x, y), angle = end, math.atan2(end[1] - start[1], end[0] - start[0])
        barbs = (
            f"{x - 7 * math.cos(a):.1f} {y - 7 * math.sin(a):.1f}"
            for a in (angle - 0.4, angle + 0.4)
        )
        path = f"M{start[0]:g} {start[1]:g}L{x:g} {y:g}M{next(barbs)}L{x:g} {y:g}L{next(barbs)}"
        self.parts.append(f'<path d="{path}" fill="none" stroke="{ink}" stroke-width="1.4"/>')

    def grid(
        self, x: float, y: float, rows: int, columns: int, fill: Cells = lambda i, j: PLAIN,
        title: str = "", label: Cells = lambda i, j: "", size: float = CELL,
    ) -> None:  # fmt: skip
        for i in range(rows):
            for j in range(columns):
                self.box(x + j * size, y + i * size, size, size, label(i, j), fill(i, j))
        if title:
            self.text(x + columns * size / 2, y - 14 - 9 * title.count("\n"), title)

    def chain(
        self, x: float, y: float, w: float, h: float, boxes: Sequence[tuple[str, str]]
    ) -> None:
        """Draws boxes from left to right, each a text and a fill, with arrows between them."""
        for n, (text, fill) in enumerate(boxes):
            self.box(left := x + n * (w + 30), y, w, h, text, fill)
            if n:
                self.arrow((left - 30, y + h / 2), (left, y + h / 2))

    def svg(self) -> str:
        size = f'width="{self.width}" height="{self.height}"'
        font = 'font-family="Helvetica, Arial, sans-serif" font-size="14"'
        view = f'viewBox="0 0 {self.width} {self.height}"'
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {view} {font}>'
        return "\n".join([head, *self.parts, "</svg>\n"])


def where(condition: Callable[[int, int], bool], fill: str) -> Cells:
    return lambda i, j: fill if condition(i, j) else PLAIN


def stages() -> Picture:
    p = Picture(740, 100)
    names = "Python", "a graph\nof ops", "IR, in several\ndialects", "kernels", "machine\ncode"
    p.chain(10, 10, 120, 52, list(zip(names, (PLAIN, BLUE, BLUE, ORANGE, GREEN), strict=True)))
    for n, step in enumerate(("trace", "lower", "fuse", "generate code")):
        p.text(145 + 150 * n, 82, step)
    return p


def graph_break() -> Picture:
    p = Picture(660, 170)
    test = "Python\nif the value > 1:"
    p.chain(10, 58, 180, 54, [("Graph 1\nthe ops before the test", BLUE), (test, ORANGE)])
    for y, side in ((10, "true"), (106, "false")):
        p.box(470, y, 180, 54, f"Graph {2 + (y > 10)}\nthe ops if it is {side}", BLUE)
        p.arrow((400, 85), (470, y + 27))
    p.text(205, 132, "nothing is fused across the break")
    return p


def indexing_maps() -> Picture:
    p = Picture(640, 140)
    own = where(lambda i, j: (i, j) == (1, 2), BLUE)
    p.grid(140, 50, 2, 4, own, "scores\n(d0, d1)")
    p.grid(320, 64, 1, 4, where(lambda i, j: j == 2, BLUE), "bias\n(d1)")
    p.grid(500, 50, 2, 4, own, "result\n(d0, d1)")
    p.text(286, 78, "+")
    p.text(466, 78, "=")
    p.text(10, 78, "the iteration\nd0 = 1, d1 = 2", "start")
    return p


def workgroups() -> Picture:
    p = Picture(700, 200)
    p.grid(
        20,
        46,
        8,
        8,
        lambda i, j: TINTS[i // 4 * 2 + j // 4],
        "the result: a tile\nfor each workgroup",
        size=17,
    )
    p.arrow((170, 110), (240, 110))
    for i in range(4):
        p.box(280, 54 + 30 * i, 120, 30, "a vector", ORANGE)
    p.text(340, 23, "a tile on a CPU:\none thread, with vectors")
    p.text(450, 114, "or")
    p.grid(500, 54, 4, 4, lambda i, j: ORANGE, label=lambda i, j: str(4 * i + j), size=30)
    p.text(560, 23, "a tile on a GPU:\n16 threads, one element each")
    return p


def loop_order() -> Picture:
    p = Picture(660, 200)
    p.grid(
        40,
        50,
        4,
        8,
        where(lambda i, j: j == 1, ORANGE),
        "k innermost: each read\nis in another cache line",
    )
    p.arrow((82, 56), (82, 156), INK)
    p.grid(
        390, 50, 4, 8, where(lambda i, j: i == 1, GREEN), "j innermost: the reads\nare contiguous"
    )
    p.arrow((396, 92), (608, 92), INK)
    p.text(152, 180, "B")
    p.text(502, 180, "B")
    return p


def register_tile() -> Picture:
    p = Picture(680, 220)
    p.grid(20, 50, 6, 6, where(lambda i, j: i < 4 and j == 2, BLUE), "A: 4 numbers", size=22)
    p.grid(200, 50, 6, 10, where(lambda i, j: i == 2 and j < 8, ORANGE), "B: 8 numbers", size=22)
    p.arrow((424, 116), (448, 116))
    p.grid(
        452,
        50,
        6,
        10,
        where(lambda i, j: i < 4 and j < 8, GREEN),
        "C: 32 sums, in registers",
        size=22,
    )
    p.text(176, 116, "×")
    p.text(340, 204, "One step of k loads 12 numbers and does 32 multiply-adds.")
    return p


def attention() -> Picture:
    p = Picture(720, 200)
    p.box(10, 40, 40, 140, "Q", BLUE)
    p.box(90, 90, 140, 40, "K, transposed", ORANGE)
    p.box(270, 40, 140, 140, "scores", PINK)
    p.box(540, 40, 40, 140, "V", GREEN)
    p.box(630, 40, 60, 140, "result")
    for x, text in ((70, "×"), (250, "="), (475, "softmax of\neach row, then ×"), (605, "=")):
        p.text(x, 110, text)
    for x, shape in ((30, "n × d"), (340, "n × n"), (560, "n × d"), (660, "n × d")):
        p.text(x, 24, shape)
    p.text(160, 74, "d × n")
    return p


def online_softmax() -> Picture:
    p = Picture(740, 170)
    state = "maximum m\ntotal ℓ\nweighted sum"
    p.chain(
        10,
        90,
        120,
        68,
        [("m = −∞\nℓ = 0\nsum = 0", PLAIN), *((state, x) for x in TINTS[:3]), ("sum / ℓ", PLAIN)],
    )
    for n in range(3):
        p.grid(172 + 150 * n, 34, 1, 4, lambda i, j, n=n: TINTS[n], f"block {n + 1}", size=24)
        p.arrow((220 + 150 * n, 58), (220 + 150 * n, 90))
    p.text(80, 46, "one query's scores")
    return p


def kv_cache() -> Picture:
    p = Picture(640, 190)
    for n, step in enumerate(("prefill", "decode step 1", "decode step 2", "decode step 3")):
        p.text(110, 48 + 38 * n, step, "end")
        p.grid(
            125,
            34 + 38 * n,
            1,
            6 + n,
            lambda i, j, n=n: ORANGE if j >= (5 + n if n else 0) else BLUE,
        )
    p.text(125, 16, "a key and a value for each token", "start")
    for y, fill, meaning in (
        (72, ORANGE, "computed in this step"),
        (110, BLUE, "read from the cache"),
    ):
        p.box(430, y, CELL, CELL, fill=fill)
        p.text(468, y + 14, meaning, "start")
    return p


def bits() -> Picture:
    p = Picture(700, 190)
    floats = {"float32": 23, "bfloat16": 7}
    for n, (name, fraction) in enumerate(floats.items()):
        p.text(80, 43 + 56 * n, name, "end")
        p.grid(
            95,
            34 + 56 * n,
            1,
            9 + fraction,
            lambda i, j: (PINK, *[BLUE] * 8, *[GREEN] * 23)[j],
            size=18,
        )
        for x, text in (
            (100, "sign"),
            (185, "exponent: 8"),
            (257 + 9 * fraction, f"fraction: {fraction}"),
        ):
            p.text(x, 20 + 56 * n, text)
    p.text(80, 155, "int8", "end")
    p.grid(95, 146, 1, 8, lambda i, j: ORANGE, size=18)
    p.text(255, 155, "a whole number from −128 to 127", "start")
    return p


def levels() -> Picture:
    p = Picture(700, 150)
    p.box(40, 14, 620, 26, "the outlier row's weights", ORANGE)
    p.box(332, 52, 36, 26, fill=BLUE)
    p.text(378, 65, "an ordinary row's weights", "start")
    for n in range(41):
        p.box(40 + 15.5 * n, 92, 0.5, 16)
    for x, text in ((40, "−127"), (350, "0"), (660, "127"), (195, "levels (not all are drawn)")):
        p.text(x, 126, text)
    return p


def vectors_threads() -> Picture:
    p = Picture(660, 180)
    for x, title in ((30, "CPU: one thread, one instruction"), (390, "GPU: eight threads")):
        p.grid(x, 34, 1, 8, title=title)
        p.grid(x, 136, 1, 8)
        for j in range(8):
            p.arrow((x + 14 + CELL * j, 62), (x + 14 + CELL * j, 85))
            p.arrow((x + 14 + CELL * j, 113), (x + 14 + CELL * j, 136))
    p.box(30, 85, 8 * CELL, CELL, "divide a vector", BLUE)
    p.grid(390, 85, 1, 8, lambda i, j: TINTS[j % 4], label=lambda i, j: "÷")
    return p


def grid() -> Picture:
    p = Picture(600, 120)
    p.box(110, 6, 480, 104, fill="none")
    p.text(350, 96, "the grid")
    p.text(100, 28, "workgroup_id", "end")
    p.text(100, 60, "thread_id", "end")
    for n in range(3):
        p.grid(125 + 156 * n, 42, 1, 4, lambda i, j, n=n: TINTS[n], str(n), lambda i, j: str(j), 34)
    return p


def _puzzle(length: int, group: int, reads: Callable[[int], Sequence[int]]) -> Picture:
    """Draws x above out, each of whose cells has its thread's id and its workgroup's colour."""
    threads = math.ceil(length / group) * group
    p = Picture(200 + 36 * threads, 140)
    p.text(160, 28, "x, by index", "end")
    p.text(160, 112, "out, by thread", "end")
    p.grid(175, 10, 1, length, label=lambda i, j: str(j), size=36)
    tint: Cells = lambda i, j: TINTS[j // group] if j < length else "none"  # noqa: E731
    p.grid(175, 94, 1, threads, tint, label=lambda i, j: str(j % group), size=36)
    for j in range(length):
        for k in reads(j):
            p.arrow(
                (193 + 36 * k, 46),
                (193 + 36 * j + 8 * max(-2, min(k - j, 0)) * (len(reads(j)) > 1), 94),
            )
    return p


def puzzle_matrix() -> Picture:
    p = Picture(560, 250)
    tint: Cells = lambda i, j: TINTS[i // 4 * 2 + j // 4] if i < 5 and j < 6 else "none"  # noqa: E731
    p.grid(80, 34, 8, 8, tint, "axis 0 →", size=26)
    p.text(40, 138, "axis 1\n↓")
    p.text(310, 138, "Each colour is a workgroup.\nA dashed thread has no element.", "start")
    return p


def memories() -> Picture:
    p = Picture(660, 220)
    for n, x in enumerate((10, 340)):
        p.box(x, 8, 310, 140, fill="none")
        p.text(x + 155, 22, f"workgroup {n}")
        for thread in range(3):
            p.box(x + 12 + 98 * thread, 38, 90, 46, "a thread's\nregisters", GREEN)
        p.box(x + 12, 98, 286, 38, "shared memory: tens of kB, fast", ORANGE)
        p.arrow((x + 145, 148), (x + 145, 174))
        p.arrow((x + 165, 174), (x + 165, 148))
    p.box(10, 174, 640, 38, "global memory: many GB, slow", BLUE)
    return p


def tree() -> Picture:
    p = Picture(560, 240)
    for n, count in enumerate((8, 4, 2, 1)):
        p.grid(20, 10 + 62 * n, 1, 8, where(lambda i, j, count=count: j < count, BLUE), size=32)
        for j in range(count if n else 0):
            for k in (j, j + count):
                p.arrow((36 + 32 * k, 62 * n - 20), (36 + 32 * j + 5 * (k > j), 10 + 62 * n))
        if n:
            p.text(295, 62 * n - 5, f"barrier, then add at a distance of {count}", "start")
    return p


def coalescing() -> Picture:
    p = Picture(660, 210)
    p.grid(
        40,
        50,
        4,
        8,
        where(lambda i, j: i == 0, GREEN),
        "coalesced: 8 threads,\n1 piece moved",
        lambda i, j: "" if i else str(j),
    )
    p.grid(
        390,
        50,
        4,
        8,
        lambda i, j: ORANGE if j else GREEN,
        "not coalesced: 4 threads,\n4 pieces moved",
        lambda i, j: "" if j else str(i),
    )
    p.text(330, 188, "Each row is a piece of 32 bytes. Orange is moved and not used.")
    return p


def tiled_matmul() -> Picture:
    p = Picture(640, 200)
    for x, name, fill, path in ((30, "a", BLUE, (1, 0)), (240, "b", ORANGE, (0, 1))):

        def tint(i: int, j: int, fill: str = fill, path: tuple[int, int] = path) -> str:
            return fill if (i if path[0] else j) == 1 else PLAIN

        def step(i: int, j: int, path: tuple[int, int] = path) -> str:
            return str(1 + (j if path[0] else i)) if (i if path[0] else j) == 1 else ""

        p.grid(x, 34, 3, 3, tint, name, step, 42)
    p.grid(450, 34, 3, 3, where(lambda i, j: i == j == 1, GREEN), "out", size=42)
    p.text(198, 97, "×")
    p.text(408, 97, "=")
    p.text(303, 184, "Each square is a tile of 8×8. The numbers are the steps of one workgroup.")
    return p


def rewrite() -> Picture:
    p = Picture(620, 150)
    p.text(70, 34, "before", "end")
    p.text(70, 116, "after", "end")
    p.chain(90, 14, 130, 40, [("t = a @ b", ORANGE), ("y = t @ v", ORANGE), ("relu(y)", PLAIN)])
    p.chain(90, 96, 130, 40, [("u = b @ v", GREEN), ("y = a @ u", GREEN), ("relu(y)", PLAIN)])
    p.box(82, 6, 306, 56, fill="none")
    p.box(82, 88, 306, 56, fill="none")
    p.arrow((235, 62), (235, 88))
    p.text(245, 75, "the pattern becomes the replacement", "start")
    return p


def causal_blocks() -> Picture:
    p = Picture(520, 210)
    kinds = (BLUE, "computed"), (ORANGE, "computed, and masked in part"), ("none", "skipped")
    p.grid(90, 34, 5, 5, lambda i, j: kinds[(j >= i) + (j > i)][0], "blocks of keys →", size=33)
    p.text(42, 116, "queries\n↓")
    for n, (fill, meaning) in enumerate(kinds):
        p.box(285, 62 + 38 * n, 24, 24, fill=fill)
        p.text(318, 74 + 38 * n, meaning, "start")
    return p


def pictures() -> Iterator[tuple[str, str]]:
    """Yields each file's name and text."""
    drawn = (
        *(stages, graph_break, indexing_maps, workgroups, loop_order, register_tile, attention),
        *(online_softmax, kv_cache, bits, levels, vectors_threads, grid, puzzle_matrix, memories),
        *(tree, coalescing, tiled_matmul, rewrite, causal_blocks),
    )
    named = {x.__name__.replace("_", "-"): x() for x in drawn} | {
        "puzzle-reverse": _puzzle(8, 8, lambda j: [7 - j]),
        "puzzle-workgroups": _puzzle(12, 4, lambda j: [j]),
        "puzzle-edge": _puzzle(10, 4, lambda j: [j]),
        "puzzle-window": _puzzle(10, 4, lambda j: range(max(j - 2, 0), j + 1)),
    }
    yield from ((f"{name}.svg", picture.svg()) for name, picture in named.items())


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, svg in pictures():
        (FOLDER / name).write_text(svg, encoding="utf-8")
