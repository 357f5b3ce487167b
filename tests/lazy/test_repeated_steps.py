"""A repeated step is recognized without its graph, so steps that differ in any way must not be."""

import gc
import math
import weakref

import pytest
import torch
from stage_models import line_of

from explorer import lazy
from explorer.graph import fingerprint
from explorer.lazy import backend, step
from explorer.recording.ops.pending import Extraction

A, B = torch.arange(1.0, 10).view(3, 3), torch.arange(9.0).view(3, 3).flip(0) - 3.5
F = torch.nn.functional

# Each is a function of two matrices and a choice, with the choices that are made in turn.
DIFFERENCES = {
    "op": (lambda a, b, op: op(a, b), [torch.add, torch.sub]),
    "operand order": (lambda a, b, n: (a + b) - (a, b)[n], [0, 1]),
    "one input or two": (lambda a, b, n: a * (a, b)[n], [0, 1]),
    "which result": (lambda a, b, n: torch.aminmax(a, dim=0)[n] + 1, [0, 1]),
    "which are kept": (lambda a, b, n: ((y := a + b), y * y)[n:], [0, 1]),
    "number": (lambda a, b, x: a.reciprocal() * x, [0.0, -0.0, math.nan, 2.0, math.inf]),
    "number's type": (lambda a, b, x: a.long() * x, [1, 1.0, True]),
    "keyword": (lambda a, b, x: torch.add(a, b, alpha=x), [2.0, 3.0]),
    "string": (lambda a, b, x: b.div(a, rounding_mode=x), ["floor", "trunc"]),
    "number that is built in": (lambda a, b, x: F.leaky_relu(b, x), [0.0, -0.0, 0.5]),
    "which bound": (lambda a, b, x: b.clamp(**{x: 1.0}), ["min", "max"]),
    "axis": (lambda a, b, n: a.sum(n), [0, 1]),
    "dtype": (lambda a, b, x: b.to(x) + 1, [torch.int32, torch.float64]),
    "list": (lambda a, b, n: torch.cat([a, b, a][n:]), [0, 1]),
    "write": (lambda a, b, n: (a[n].mul_(2), a)[1], [0, 1, 2]),
}


@pytest.fixture
def checked_graphs(monkeypatch, lazy_cpu):
    """Compares each step's decoded graph with the one that is extracted from its nodes."""
    encode = step.encode

    def checking(nodes, outputs, structures):
        encoded, inputs = encode(nodes, outputs, structures)
        graphs = encoded.graph, Extraction(nodes).graph(outputs)
        ours, expected = ((fingerprint(x), [op.sources for op in x.ops]) for x in graphs)
        assert ours == expected
        return encoded, inputs

    monkeypatch.setattr(step, "encode", checking)


def assert_as_in_eager(function, *arguments):
    def run(device):
        given = [x.clone().to(device) if torch.is_tensor(x) else x for x in arguments]
        results = function(*given)
        lazy.mark_step()
        return repr([x.cpu() for x in (results if type(results) is tuple else [results])])

    assert run("lazy") == run("cpu")  # as text, in which -0.0 is not 0.0


@pytest.mark.parametrize("name", DIFFERENCES)
@pytest.mark.long_cases("write|type|string|list|which|keyword")
def test_steps_that_differ_get_their_own_results(name, checked_graphs):
    function, choices = DIFFERENCES[name]
    for choice in choices:
        assert_as_in_eager(function, A, B, choice)
    compiles = lazy.metrics().compiles
    for choice in choices:
        assert_as_in_eager(function, B + 9, A, choice)
    assert lazy.metrics().compiles == compiles


def test_dynamic_sizes_serve_only_steps_whose_other_numbers_agree(checked_graphs):
    def function(x, table, axis, index, slope):
        return F.leaky_relu(x, slope) + table.select(axis, index)

    def check(rows, *numbers):
        assert_as_in_eager(function, B.repeat(rows, 1), A, *numbers)
        return lazy.metrics().compiles

    check(2, 0, 0, 0.5)
    assert check(3, 0, 1, 0.5) == check(4, 0, 2, 0.5) == check(5, 0, 0, 0.5)
    check(6, 1, 0, 0.5)
    check(7, 0, 0, 0.25)


def test_a_repeated_step_has_its_own_lines_and_builds_no_graph_until_asked(lazy_cpu):
    table, good, bad = (x.to("lazy") for x in (A, torch.tensor([1]), torch.tensor([7])))
    for _ in range(2):
        table[good].tolist()
    assert "graph" not in vars(backend._recorder.latest.encoded)

    def elsewhere(ids):
        return table[ids].tolist()

    elsewhere(good)
    assert lazy.get_latest_computation().graph.ops[0].source.line == line_of("ids]", elsewhere)
    with pytest.raises(IndexError, match=r"table\[ids\]"):
        elsewhere(bad)


def test_a_step_frees_its_inputs_with_no_garbage_collection(lazy_cpu):
    x = A.to("lazy")
    for _ in range(2):
        x.exp().tolist()
    gc.disable()
    try:
        A.to("lazy").exp().tolist()
        (data,) = map(weakref.ref, backend._recorder.latest.inputs)
        kept = lazy.get_latest_computation()
        x.exp().tolist()
        assert lazy.history()[-2].computation is kept
        del kept
        assert data() is None
    finally:
        gc.enable()
