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
    purpose: str  # that the menu of views is arranged by
    needs: Has


LOOK, RUN, CHANGE = "Look", "Run", "Change"
VIEWS = [
    View("source", "Python", "text.js SourceView", LOOK, Has.GRAPH),
    View("graph", "Graph", "graph.js GraphView", LOOK, Has.GRAPH),
    View("ir", "IR", "text.js IrView", LOOK, Has.GRAPH),
    View("passes", "Passes", "passes.js PassesView", LOOK, Has.STAGES),
    View("parameters", "Parameters", "parameters.js ParametersView", LOOK, Has.TRACE),
    View("debug", "Debug string", "text.js DebugView", LOOK, Has.TRACE),
    View("results", "Results", "results.js ResultsView", RUN, Has.PROGRAM),
    View("kernels", "Kernels", "kernels.js KernelsView", RUN, Has.PROGRAM),
    View("values", "Values", "flows.js ValuesView", RUN, Has.PROGRAM | Has.TRACE),
    View("steps", "Steps", "steps.js StepsView", RUN, Has.STEPS),
    View("inputs", "Inputs", "inputs.js InputsView", CHANGE, Has.INPUTS),
    View("edit", "Edit", "playground.js PlaygroundView", CHANGE, Has.TEXT),
    View("steer", "Steer", "steer.js SteerView", CHANGE, Has.PROGRAM),
    View("variants", "Variants", "variants.js VariantsView", CHANGE, Has.PROGRAM),
]
