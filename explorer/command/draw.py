"""`explorer draw`: saves a figure of a model, or of one of its stages."""

from __future__ import annotations

import argparse
import re
import sys
from typing import Any

from explorer.command.subjects import Loaded, add_subject, load

_OVERLAYS = ("fusion", "time", "flops", "memory", "error", "tier", "phase")
_PASSED_ON = ("fit", "min_font", "direction", "depth", "expand", "collapse", "focus", "highlight")


def add_to(subparsers: Any) -> None:
    parser = subparsers.add_parser("draw", help="save a picture of a model's graph")
    add_subject(parser)
    add = parser.add_argument
    several: dict[str, Any] = {"action": "append", "default": []}
    add("-o", "--output", **several, help=".svg, .pdf, .png, .tex, .pptx, .drawio or .dot")
    add("--stage", help="draw a stage of the compiler, such as linalg or flow")
    add("--fit", type=_page, help="slide, column, page, or a size in points such as 400x300")
    add("--min-font", type=float, metavar="POINTS", help="the smallest text to allow")
    add("--direction", choices=("down", "right", "up"))
    add("--depth", type=int, help="open this many levels of modules")
    add("--expand", **several, metavar="PATH", help="open a module")
    add("--collapse", **several, metavar="PATH", help="close a module")
    add("--focus", metavar="PATH", help="draw one module only")
    add("--highlight", **several, metavar="PATH", help="mark a module")
    add("--style", default="code", help="code, or paper for the names that readers know")
    add("--label", **several, type=_pair, metavar="PATH=TEXT", help="name a node or an edge")
    add("--color", **several, type=_pair, metavar="PATH=COLOR", help="colour a node or an edge")
    add("--group", **several, type=_pair, metavar="NAME=PATH", help="put a module in a frame")
    add("--hide", **several, metavar="PATH", help="leave a node or an edge out")
    add("--callout", action="append", metavar="PATH", help="open a module beside the main path")
    add("--no-callouts", action="store_true", help="open modules only in place")
    add("--no-shapes", action="store_true", help="write no shapes on the edges")
    add("--no-batch", action="store_true", help="leave the batch size out of the shapes")
    add("--mark-frozen", action=argparse.BooleanOptionalAction, help="frozen and trainable weights")
    add("--no-fold", action="store_true", help="draw every copy of a repeated block")
    add("--no-wrap", action="store_true", help="draw one long strip")
    add("--plumbing", action="store_true", help="show views, casts, constants and masks")
    add("--overlay", choices=_OVERLAYS)
    add("--theme", default="light", help="light, dark, print or projector")
    add("--title", default="")
    add("--dpi", type=float, default=200, help="for PNG (default: 200)")
    parser.set_defaults(run=run)


def _page(text: str) -> str | tuple[float, float]:
    size = re.fullmatch(r"(\d+(?:\.\d+)?)[x×](\d+(?:\.\d+)?)", text)
    return (float(size[1]), float(size[2])) if size else text


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no '='")
    return key.strip(), value.strip()


def run(options: argparse.Namespace) -> int:
    from explorer.drawing import Figure
    from explorer.drawing.options import DrawOptions

    names = (*_PASSED_ON, "theme", "title", "style", "hide")
    settings = {name: getattr(options, name) for name in names}
    groups = {name: [path for x, path in options.group if x == name] for name, _ in options.group}
    settings |= {"labels": dict(options.label), "colors": dict(options.color), "groups": groups}
    settings |= {"plumbing": True} if options.plumbing else {}
    settings |= {"fold": not options.no_fold, "wrap": not options.no_wrap}
    settings |= {"shapes": not options.no_shapes, "batch": not options.no_batch}
    settings |= {"callouts": options.callout or ([] if options.no_callouts else None)}
    settings |= {"mark_frozen": options.mark_frozen}
    DrawOptions.of(settings)  # a typo should not cost a trace and a compile
    for path in options.output:
        Figure.format_of(path)
    loaded = load(options)
    if options.stage:
        subject = loaded.stage(options.stage)
    elif options.overlay in ("fusion", "time", "error", "tier"):
        subject = loaded.program
    else:
        subject = loaded.subject
    if options.function and hasattr(subject, "graph_of"):
        settings["function"] = options.function
    figure = subject.draw(overlay=_overlay(options.overlay, loaded), **settings)
    for path in options.output:
        figure.save(path, dpi=options.dpi)
    if not options.output:
        sys.stdout.buffer.write(figure.to_bytes("svg"))
    return 0


def _overlay(name: str | None, loaded: Loaded) -> Any:
    if name not in ("time", "error"):
        return name
    measure = loaded.program.profile if name == "time" else loaded.program.verify
    return measure(*loaded.inputs, **loaded.kwargs)
