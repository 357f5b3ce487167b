"""The views that a pane can show. Python and JavaScript both go by this list."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Has(enum.Flag):
    """What a subject offers."""

    GRAPH = enum.auto()
    TRACE = enum.auto()
    STAGES = enum.auto()
    PROGRAM = enum.auto()
    INPUTS = enum.auto()  # that can be changed
    TEXT = enum.auto()  # that can be edited
    STEPS = enum.auto()


class View(NamedTuple):
    name: str
    title: str
    script: str  # in static/views, and the class that it exports
    needs: Has
    needs_kernel: bool = False


VIEWS = [
    View("source", "Python", "text.js SourceView", Has.GRAPH),
    View("graph", "Graph", "graph.js GraphView", Has.GRAPH),
    View("ir", "IR", "text.js IrView", Has.GRAPH),
    View("debug", "Debug string", "text.js DebugView", Has.TRACE),
    View("passes", "Passes", "passes.js PassesView", Has.STAGES),
    View("edit", "Edit", "playground.js PlaygroundView", Has.TEXT, needs_kernel=True),
    View("steer", "Steer", "steer.js SteerView", Has.PROGRAM, needs_kernel=True),
    View("variants", "Variants", "variants.js VariantsView", Has.PROGRAM, needs_kernel=True),
    View("kernels", "Kernels", "kernels.js KernelsView", Has.PROGRAM),
    View("values", "Values", "flows.js ValuesView", Has.PROGRAM | Has.TRACE, needs_kernel=True),
    View("parameters", "Parameters", "parameters.js ParametersView", Has.TRACE),
    View("inputs", "Inputs", "inputs.js InputsView", Has.INPUTS, needs_kernel=True),
    View("results", "Results", "results.js ResultsView", Has.PROGRAM),
    View("steps", "Steps", "steps.js StepsView", Has.STEPS),
]
