"""A display list as a TikZ picture, with named nodes and styles, in the document's own font."""

import itertools
import re
import unicodedata

from pylatexenc.latexencode import unicode_to_latex

from explorer.drawing import formulas
from explorer.drawing.formats.display_list import DisplayList, Pen, Shape, Stroke, TextRun
from explorer.drawing.formats.svg import number
from explorer.drawing.layout.scene import Point
from explorer.graph.names import unique

_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"[": "{[}", "]": "{]}", "-": "{-}", "`": r"\textasciigrave{}", "\xa0": "~"}
    | {"×": r"$\times$", "∂": r"$\partial$", "−": "$-$", "÷": r"$\div$", "µ": r"$\mu$"}
    | {"≤": r"$\leq$", "≥": r"$\geq$", "→": r"$\to$", "…": r"\dots{}", "–": "--", "·": r"$\cdot$"}
    | {"′": r"$^\prime$", "″": r"$^{\prime\prime}$", "\u202f": r"\,", "\u200b": "{}"}
    | {"●": r"$\bullet$", "★": r"$\star$", "✓": r"$\surd$", "✗": r"$\times$"}
)


def to_tikz(drawn: DisplayList) -> str:
    return _Picture(drawn).text()


def _in_text(text: str) -> str:
    return re.sub(r"[^\0-\x7f]", lambda found: _command(found[0]), text.translate(_ESCAPES))


def _in_math(formula: str) -> str:
    """Escapes %, # and &, which mathtext reads literally and TeX does not."""
    formula = re.sub(r"(?<!\\)([%#&])", r"\\\1", formula)
    return re.sub(r"[^\0-\x7f]", lambda found: f"\\text{{{_in_text(found[0])}}}", formula)


def _command(char: str) -> str:
    """Returns TeX for a character. pdflatex reads accented Latin letters, not Greek or math."""
    kind, _, code = unicodedata.decomposition(char).partition(" ")
    if kind in ("<sub>", "<super>") and " " not in code:
        return f"\\text{kind[1:-1]}script{{{_in_text(chr(int(code, 16)))}}}"
    plain = unicodedata.normalize("NFD", char)[0]
    is_symbol = kind == "<font>" or unicodedata.category(char) == "Sm" or "\u2000" < char < "\u2c00"
    if is_symbol or unicodedata.name(plain, "").startswith("GREEK"):
        command = unicode_to_latex(plain if char.isalpha() else char, unknown_char_warning=False)
        return "{" + command.replace(r"\mathscr", r"\mathcal") + "}"  # which needs no package
    return char


class _Picture:
    def __init__(self, drawn: DisplayList) -> None:
        self._drawn = drawn
        self._has_math = False
        self._colours: dict[str, str] = {}
        self._styles: dict[str, str] = {}  # style names, by their options
        self._nodes: dict[str, tuple[str, Shape]] = {}  # by the shape's name

    def text(self) -> str:
        drawn = self._drawn
        paper = self._colour(drawn.paper, "paper")
        corner = _at((drawn.width, drawn.height))
        body = [f"\\path[use as bounding box, fill={paper}] (0,0) rectangle {corner};"]
        # An edge names its nodes, so it comes after them.
        for layer in sorted(drawn.layers, key=lambda layer: layer.kind == "edge"):
            for mark in layer.marks:
                body.append(self._shape(mark) if isinstance(mark, Shape) else self._stroke(mark))
        lines = [
            r"% \input this in a document that has \usepackage{tikz}.",
            *[r"% Its math may also need \usepackage{amsmath,amssymb}."] * self._has_math,
            r"\begingroup",
            r"% A title is narrowed if the document's bold type would run into what follows it.",
            r"\def\atmost#1#2{\sbox0{#2}\ifdim\wd0>#1\resizebox{#1}{\height}{#2}\else#2\fi}%",
            *(
                f"\\definecolor{{{x}}}{{HTML}}{{{rgb[1:].upper()}}}"
                for rgb, x in self._colours.items()
            ),
            r"\begin{tikzpicture}[x=1bp, y=-1bp,",
            "  every node/.style={inner sep=0, outer sep=0, align=center},",
            *(f"  {name}/.style={{{options}}}," for options, name in self._styles.items()),
            "]",
            *(f"  {line}" for line in body),
            r"\end{tikzpicture}%",
            r"\endgroup",
        ]
        return "\n".join(lines) + "\n"

    def _colour(self, rgb: str, hint: str) -> str:
        if rgb not in self._colours:
            self._colours[rgb] = unique(
                f"figure{hint.title().replace(' ', '')}", self._colours.values()
            )
        return self._colours[rgb]

    def _style(self, hint: str, options: list[str]) -> str:
        if (said := ", ".join(options)) not in self._styles:
            self._styles[said] = unique(f"{hint} style", self._styles.values())
        return self._styles[said]

    def _look(self, hint: str, fill: str, pen: Pen | None, radius: float) -> list[str]:
        options = [f"fill={self._colour(fill, hint)}"] if fill else []
        if pen:
            options += [
                f"draw={self._colour(pen.colour, 'line')}",
                f"line width={number(pen.width)}bp",
            ]
        if pen and pen.dashes:
            options.append("dash pattern=on {}bp off {}bp".format(*map(number, pen.dashes)))
        return options + ([f"rounded corners={number(radius)}bp"] if radius else [])

    def _run(self, run: TextRun, first: TextRun) -> str:
        """Returns the TeX of a line, with font commands where it differs from the first."""
        changes = self._font(run) if run[1:3] != first[1:3] else ""
        changes += (
            f"\\color{{{self._colour(run.colour, 'text')}}}" if run.colour != first.colour else ""
        )
        text = "".join(
            f"${_in_math(piece)}$" if is_formula else _in_text(piece)
            for piece, is_formula in formulas.pieces(run.text)
        )
        self._has_math |= formulas.OPEN in run.text or "\\ensuremath" in text
        return f"{{{changes} {text}}}" if changes else text

    def _font(self, run: TextRun) -> str:
        size = f"\\fontsize{{{number(run.size)}bp}}{{{number(self._drawn.leading)}bp}}"
        return size + (r"\bfseries" if run.is_bold else r"\mdseries")

    def _shape(self, shape: Shape) -> str:
        box, hint = shape.box, shape.style or "text"
        options = self._look(hint, shape.fill, shape.pen, min(shape.radius, box.height / 2 - 0.01))
        options = options if shape.pen else ["anchor=west", "align=left"]
        for run in shape.runs[:1]:
            options += [f"font={self._font(run)}", f"text={self._colour(run.colour, 'text')}"]
        style = self._style(hint, options)
        lines = [self._run(run, shape.runs[0]) for run in shape.runs]
        text = r" \\ ".join(lines)
        if not shape.pen:
            if len(shape.runs) == 1 and shape.runs[0].is_bold:
                text = f"\\atmost{{{number(box.width)}bp}}{{{text}}}"
            return f"\\node[{style}] at {_at((box.x, box.centre[1]))} {{{text}}};"
        name = ""
        if shape.name:
            words = re.findall("[a-z0-9]+", shape.runs[0].text.lower()) if shape.runs else []
            taken = [x for x, _ in self._nodes.values()]
            name = unique("-".join(words[:4]) or hint.replace(" ", "-"), taken)
            self._nodes[shape.name] = name, shape
        size = f"minimum width={number(box.width)}bp, minimum height={number(box.height)}bp"
        text = (
            r" \\ ".join(f"{x}\\hspace*{{{number(shape.inset)}bp}}" for x in lines)
            if shape.inset
            else text
        )
        return f"\\node[{style}, {size}] {name and f'({name}) '}at {_at(box.centre)} {{{text}}};"

    def _stroke(self, stroke: Stroke) -> str:
        hint, corners = "edge" if stroke.is_arrow else "line", stroke.corners
        options = self._look(hint, stroke.fill, stroke.pen, 0)
        style = self._style(hint, options + (["-latex"] if stroke.is_arrow else []))
        steps = [abs(a[0] - b[0]) + abs(a[1] - b[1]) for a, b in itertools.pairwise(corners)]
        bend = min(stroke.bend, min(steps) / 2) if len(corners) > 2 else 0
        places = list(map(_at, corners))
        for index, name in zip((0, -1), stroke.ends, strict=True):
            places[index] = self._anchor(name, corners[index]) if name else places[index]
        rounded = f", rounded corners={number(bend)}bp" if bend else ""
        return f"\\path[{style}{rounded}] {' -- '.join(places)};"

    def _anchor(self, shape_name: str, point: Point) -> str:
        """Returns a point relative to the nearest side, so that the edge follows the node."""
        name, shape = self._nodes[shape_name]
        box, (x, y) = shape.box, shape.box.centre
        sides = {
            "north": (x, box.y),
            "south": (x, box.bottom),
            "west": (box.x, y),
            "east": (box.right, y),
        }
        side = min(
            sides,
            key=lambda s: abs(point[s in ("north", "south")] - sides[s][s in ("north", "south")]),
        )
        dx, dy = point[0] - sides[side][0], point[1] - sides[side][1]
        shift = f"[shift={{{_at((dx, dy))}}}]" if abs(dx) + abs(dy) > 0.05 else ""
        return f"({shift}{name}.{side})"


def _at(point: Point) -> str:
    return f"({number(point[0])},{number(point[1])})"
