"""The views that a pane can show. Python and JavaScript both go by this list."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Feature(enum.Flag):
    """What a workload offers."""

    GRAPH = enum.auto()
    TRACE = enum.auto()
    STAGES = enum.auto()
    PROGRAM = enum.auto()
    INPUTS = enum.auto()  # that can be changed
    TEXT = enum.auto()  # that can be edited
    STEPS = enum.auto()
    KERNEL_CALLS = enum.auto()  # of kernels in Python, which can be simulated


class View(NamedTuple):
    name: str
    title: str
    script: str  # in static/views, and the class that it exports
    purpose: str  # that the menu of views is arranged by
    needs: Feature


LOOK, RUN, CHANGE = "Look", "Run", "Change"
VIEWS = [
    View("source", "Python", "text.js SourceView", LOOK, Feature.GRAPH),
    View("graph", "Graph", "graph.js GraphView", LOOK, Feature.GRAPH),
    View("ir", "IR", "text.js IrView", LOOK, Feature.GRAPH),
    View("passes", "Passes", "passes.js PassesView", LOOK, Feature.STAGES),
    View("parameters", "Parameters", "parameters.js ParametersView", LOOK, Feature.TRACE),
    View("debug", "Debug string", "text.js DebugView", LOOK, Feature.TRACE),
    View("results", "Results", "results.js ResultsView", RUN, Feature.PROGRAM),
    View("kernels", "Kernels", "kernels.js KernelsView", RUN, Feature.PROGRAM),
    View("values", "Values", "values.js ValuesView", RUN, Feature.PROGRAM | Feature.TRACE),
    View("threads", "Threads", "threads.js ThreadsView", RUN, Feature.KERNEL_CALLS),
    View("steps", "Steps", "steps.js StepsView", RUN, Feature.STEPS),
    View("inputs", "Inputs", "inputs.js InputsView", CHANGE, Feature.INPUTS),
    View("edit", "Edit", "edit.js EditView", CHANGE, Feature.TEXT),
    View("steer", "Steer", "steer.js SteerView", CHANGE, Feature.PROGRAM),
    View("variants", "Variants", "variants.js VariantsView", CHANGE, Feature.PROGRAM),
]
