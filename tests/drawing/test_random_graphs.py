"""Seeded random graphs: nothing overlaps, and no op or dependency is lost."""

import random

import networkx
import pytest
import torch
from drawing.pictures import Picture

from explorer.drawing import draw
from explorer.graph import Graph, Op, Scope, Source, TensorType, Value

_ARITIES = {"relu": 1, "view": 1, "tanh": 1, "add": 2, "mul": 2, "mm": 2, "cat": 3, "t": 1}
_KINDS = ("Block", "Sequential", "Linear", "ConvolutionalFeedForwardNetwork", "X")


def random_graph(seed):
    chance = random.Random(seed)

    def value():
        return Value(TensorType(chance.choice([(8,), (1, 64, 112, 112), (4, 16)]), torch.float32))

    values = [value() for _ in range(chance.randint(1, 3))]
    names = {x: f"x{number}" for number, x in enumerate(values)}
    weights, ops, scopes = [], [], []
    for handle in range(chance.randint(4, 36)):
        while scopes and chance.random() < 0.3:
            scopes.pop()
        while len(scopes) < 3 and chance.random() < 0.25:
            path = f"{scopes[-1].path}.m{handle}" if scopes else f"m{handle}"
            scopes.append(Scope(path, chance.choice(_KINDS)))
        name = chance.choice(list(_ARITIES))
        args = [
            chance.choice(values[-chance.choice([1, 2, 3, 40]) :]) for _ in range(_ARITIES[name])
        ]
        if name == "mm":
            weights.append(value())
            args[1], names[weights[-1]] = weights[-1], f"w{handle}.weight"
        values.append(value())
        source = Source(scopes=tuple(scopes))
        ops.append(
            Op(f"aten.{name}", tuple(args), (values[-1],), handles=(handle,), sources=(source,))
        )
    used = {x for op in ops for x in op.operands}
    outputs = tuple(op.results[0] for op in ops if op.results[0] not in used)
    return Graph(tuple(names), tuple(ops), outputs, names, frozenset(weights))


def random_options(seed):
    chance = random.Random(seed)
    return {
        "direction": chance.choice(["down", "right", "up"]),
        "fit": chance.choice([None, "slide", "page"]),
        "depth": chance.choice([None, 1, 9]),
    }


@pytest.mark.filterwarnings("ignore::explorer.drawing.FitWarning")
@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_is_drawn_cleanly_and_whole(seed):
    graph = random_graph(seed)
    picture = Picture(draw(graph, fold=False, **random_options(seed)))
    assert list(picture.faults()) == []

    nodes = picture.figure.nodes
    assert sorted(x for node in nodes for x in node.ops) == list(range(len(graph.ops)))
    homes = {graph.inputs[x.inputs[0]]: x.id for x in nodes if x.kind == "input"}
    visible = [op for op in graph.ops if op.name not in ("aten.view", "aten.t")]
    homes |= {op.results[0]: x.id for x in nodes for op in visible if op.handle in x.handles}
    producers, expected = graph.producers(), set()
    for op in visible:
        for operand in op.operands:
            while operand not in homes and operand in producers:
                operand = producers[operand].operands[0]
            if operand in homes and homes[operand] != homes[op.results[0]]:
                expected.add((homes[operand], homes[op.results[0]]))
    assert picture.missing_edges() == []
    flow = networkx.DiGraph(edge[:2] for edge in picture.figure.edges)
    outputs = {node.id for node in nodes if node.kind == "output"}
    assert {edge for edge in flow.edges if edge[1] not in outputs} == expected
    assert networkx.is_directed_acyclic_graph(flow)


def random_edits(seed, figure):
    chance = random.Random(seed)
    paths = {node.id: node.paths[0] for node in figure.nodes}
    edges = [f"{paths[a]} -> {paths[b]}" for a, b, _ in figure.edges]

    def some(keys, most):
        return chance.sample(sorted(set(keys)), min(chance.randint(0, most), len(set(keys))))

    groups = {"Group": members} if (members := some(paths.values(), 3)) else {}
    return {
        "labels": {key: f"Label {n}" for n, key in enumerate(some([*paths.values(), *edges], 4))},
        "colors": dict.fromkeys(some([*paths.values(), *edges], 2), "gold"),
        "groups": groups,
    }


@pytest.mark.filterwarnings("ignore::explorer.drawing.FitWarning")
@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_shows_random_edits_cleanly(seed):
    graph, options = random_graph(seed), random_options(seed)
    edits = random_edits(seed, draw(graph, fold=False, depth=9))
    picture = Picture(draw(graph, fold=False, **options, **edits))
    assert list(picture.faults()) == [] and picture.missing_edges() == []
    assert {*edits["labels"].values(), *edits["groups"]} <= {x.split(",")[0] for x in picture.texts}
