"""The child process's side. pygraphviz's wheel holds Graphviz, so no `dot` program is needed."""

import contextlib

import pygraphviz


def positions(source: str) -> dict[str, float]:
    with contextlib.closing(pygraphviz.AGraph(string=source)) as graph:
        graph.layout("dot")
        return {str(node): float(node.attr["pos"].split(",")[0]) for node in graph}
