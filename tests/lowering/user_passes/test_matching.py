"""What a pattern matches. These run the rewritten graph in eager PyTorch, and compile nothing."""

import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close
from torch import nn

import explorer
from explorer import PassError, Rewrite
from explorer.execution.interpreter import evaluate
from explorer.lowering.user_passes import running

R = torch.randn


def applied(passes, model, *args):
    """Returns what the passes did, once the rewritten graph is known to give eager's results."""
    recording = explorer.trace(model, *args).recording
    outcome = running.run(running.checked(passes), recording.graph, recording.examples)
    tensors = dict(zip(recording.graph.inputs, args, strict=False)) | recording.state
    evaluate(outcome.graph.ops, tensors, {})
    expected = model(*args)
    expected = list(expected) if isinstance(expected, tuple | list) else [expected]
    assert_close([tensors[x] for x in outcome.graph.outputs], [x.detach() for x in expected])
    return outcome


def names(outcome):
    return [op.name.split(".")[1] for op in outcome.graph.ops]


def marked(pattern, **options):
    """A rewrite to the pattern itself, so that its matches can be counted."""
    return Rewrite("same", pattern, lambda *args: pattern(*args), **options)


def attention(q, k, v):
    return (q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])).softmax(-1) @ v


def softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def rms_norm(x, w, eps):
    y = x.float()
    return w * (y * (y.pow(2).mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def heads(x):
    return x.view(2, 5, 4, 3).transpose(1, 2)


def strided(x, w, b, stride: int, padding: int):
    return F.conv2d(x, w, b, stride, padding).relu()


def times_int(x: torch.Tensor, n: int):
    return x * n


def rotated(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


def linear_relu(x, w, b):
    return F.linear(x, w, b).relu()


def conv_norm(x, w, b, mean, var, scale, shift):
    return F.batch_norm(F.conv2d(x, w, b), mean, var, scale, shift)


MLP = nn.Sequential(nn.Linear(6, 7), nn.ReLU(), nn.Linear(7, 3), nn.ReLU())
CONV = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)).eval()
# A pattern, a model, the shapes of its inputs, and the number of matches.
CASES = {
    "twice": (lambda x: x * x.sigmoid(), lambda x: x.sigmoid() * x, [(3,)], 1),
    "not twice": (lambda x: x * x.sigmoid(), lambda x, y: x * y.sigmoid(), [(3,), (3,)], 0),
    "two are one": (lambda x, y: x * y, lambda x: x * x, [(3,)], 1),
    "commuted": (lambda a, b, c: a * b + c, lambda a, b, c: c + b * a, [(2, 3), (3,), (1,)], 1),
    "not commutative": (lambda a, b: a.exp() - b, lambda a, b: b - a.exp(), [(3,), (3,)], 0),
    "alpha": (lambda a, b: a + b, lambda a, b: torch.add(a, b, alpha=2), [(3,), (3,)], 0),
    "constant": (lambda x: x * 2, lambda x: (2.0 * x) * 3, [(3,)], 1),
    "negative zero": (lambda x: x * 0.0, lambda x: x * -0.0, [(3,)], 0),
    "number": (lambda x, c: x.exp() * c, lambda x: x.exp() * 3, [(3,)], 1),
    "annotated": (times_int, lambda x: x * 3 * 2.5 * x, [(3,)], 1),
    "number first": (lambda c, x: c - x, lambda x: 1 - x, [(3,)], 1),
    "number over": (lambda c, x: c / x, lambda x: 2 / x, [(3,)], 1),
    "slope": (lambda x, s: F.leaky_relu(x, s), lambda x: F.leaky_relu(x, 0.2), [(3,)], 1),
    "any dim": (lambda x, d: x.softmax(d).log(), lambda x: x.softmax(0).log(), [(3, 4)], 1),
    "dims": (lambda x, d: x.exp().sum(d), lambda x: x.exp().sum((0, 2)), [(3, 4, 2)], 1),
    "last dim": (lambda x: x.softmax(-1), lambda x: x.softmax(2).softmax(1), [(2, 3, 3)], 1),
    "softmax": (softmax, lambda x: softmax(x * 2), [(2, 3, 4)], 1),
    "linear": (linear_relu, MLP, [(5, 6)], 2),
    "linear of 3": (linear_relu, MLP, [(2, 5, 6)], 2),
    "linear of 1": (linear_relu, MLP, [(6,)], 2),
    "transposed": (linear_relu, lambda x: MLP(x.transpose(0, 1)), [(2, 5, 6)], 2),
    "by hand": (lambda x, w, b: (x @ w.T + b).relu(), MLP, [(2, 5, 6)], 2),
    "in addmm": (torch.matmul, MLP, [(2, 5, 6)], 2),
    "add in addmm": (lambda a, b: a + b, MLP, [(5, 6)], 0),
    "attention": (attention, attention, [(2, 3, 5, 4), (2, 3, 6, 4), (2, 3, 6, 7)], 1),
    "of heads": (attention, lambda *x: attention(*map(heads, x)), [(2, 5, 12)] * 3, 1),
    "one head": (attention, attention, [(5, 4)] * 3, 1),
    "sdpa": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        F.scaled_dot_product_attention,
        [(2, 3, 5, 4)] * 3,
        1,
    ),
    "fixed sizes": (lambda x: heads(x).exp(), lambda x: heads(x).exp(), [(2, 5, 12)], 1),
    "casts": (rms_norm, lambda x, w: rms_norm(x.half(), w.half(), 1e-5), [(2, 8), (8,)], 1),
    "no casts": (rms_norm, lambda x, w: rms_norm(x, w, 1e-6), [(2, 8), (8,)], 1),
    "only casts": (lambda x: x.half().float(), lambda x: x.half().float() + 1, [(3,)], 1),
    "slices": (rotated, rotated, [(2, 3, 8)], 1),
    "fixed slices": (
        lambda x: x[:, :32] * x[:, 32:],
        lambda x: x[:, :32] * x[:, 32:],
        [(2, 64)],
        1,
    ),
    "mask": (
        lambda s, m: s.masked_fill(m, -math.inf).softmax(-1),
        lambda s: s.masked_fill(torch.ones(4, 4).triu(1) > 0, -math.inf).softmax(-1),
        [(2, 4, 4)],
        1,
    ),
    "conv and norm": (conv_norm, CONV, [(1, 3, 8, 8)], 1),
    "conv options": (
        strided,
        nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.ReLU()),
        [(1, 3, 8, 8)],
        1,
    ),
    "options and norm": (
        lambda x, w, s, p, b: F.batch_norm(F.conv2d(x, w, None, s, p), b, b),
        lambda x, w, b: F.batch_norm(F.conv2d(x, w, None, 2, 1), (v := b.exp()), v),
        [(1, 3, 8, 8), (4, 3, 3, 3), (4,)],
        1,
    ),
    "pool": (lambda x: F.max_pool2d(x.relu(), 2), CONV, [(1, 3, 8, 8)], 1),
    "layer norm": (
        lambda x, w, b, eps: F.layer_norm(x, x.shape[-1:], w, b, eps),
        nn.LayerNorm(6, eps=1e-3),
        [(2, 5, 6)],
        1,
    ),
    "module": (nn.GELU(), lambda x: F.gelu(F.gelu(x), approximate="tanh"), [(3,)], 1),
    "two results": (lambda x: (x.sin(), x.cos()), lambda x: x.cos() + x.sin().sin(), [(3,)], 1),
    "values, indices": (lambda x: x.max(1), lambda x: tuple(x.max(1)), [(3, 4)], 1),
    "across a reshape": (lambda x: x.exp().neg(), lambda x: x.exp().view(6).neg(), [(2, 3)], 1),
    "other broadcast": (
        lambda x, y: x.exp() + y.sin(),
        lambda x, y: x.exp().view(3, 1) + y.sin(),
        [(3,), (3,)],
        0,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_pattern_matches(case):
    pattern, model, shapes, count = CASES[case]
    outcome = applied(marked(pattern), model, *map(R, shapes))
    assert len(outcome.edits) == count, outcome.misses


def test_the_functions_get_the_models_own_shapes():
    seen = []
    rewrite = marked(attention, condition=lambda q, k: seen.append((q.shape, k.shape)) or True)
    applied(rewrite, lambda *x: attention(*map(heads, x)), *R(3, 2, 5, 12))
    rewrite = marked(linear_relu, condition=lambda x: seen.append(x.shape) or True)
    applied(rewrite, MLP[:2], R(2, 5, 6))
    applied(rewrite, lambda x: MLP[:2](x.flatten(0, 1)), R(2, 5, 6))
    assert seen == [((2, 4, 5, 3),) * 2, (2, 5, 6), (10, 6)]


def test_attention_becomes_one_op():
    rewrite = Rewrite("sdpa", attention, F.scaled_dot_product_attention)
    assert len(names(applied(rewrite, attention, *R(3, 2, 3, 5, 4)))) == 1


def test_a_match_sees_earlier_replacements():
    rewrite = Rewrite("scale", lambda x, a, b: x * a * b, lambda x, a, b: x * (a * b))
    (op,) = applied(rewrite, lambda x: x * 2 * 3 * 0.5 * 4, R(3)).graph.ops
    assert op.args[1] == 12 and op.handles == (0, 1, 2, 3)


def test_overlapping_matches_are_taken_in_order():
    rewrite = Rewrite("cancel", lambda x: x.neg().neg(), lambda x: x)
    assert names(applied(rewrite, lambda x: x.neg().neg().neg(), R(3))) == ["neg"]
    assert names(applied(rewrite, lambda x: x.neg().neg().neg().neg(), R(3))) == []


def test_an_intermediate_stays_for_its_other_users():
    rewrite = Rewrite("cancel", lambda x: x.exp().log(), lambda x: x)
    assert names(applied(rewrite, lambda x: (e := x.exp()).log() + e, R(3))) == ["exp", "add"]


def test_results_that_share_an_input_are_merged():
    def merged(x, a, b):
        return (x @ torch.cat([a, b], 1)).split([a.shape[1], b.shape[1]], -1)

    def model(x, a, b):
        return (x @ a).relu().sum() + (x @ b.exp()).sum()  # `b.exp()` has to move up

    rewrite = Rewrite("merge", lambda x, a, b: (x @ a, x @ b), merged)
    assert names(applied(rewrite, model, R(2, 5, 4), R(4, 3), R(4, 2))).count("mm") == 1


def test_a_function_for_tensors_passes_over_a_number():
    rewrite = Rewrite("sub", lambda a, b: a + b, lambda a, b: (a.neg() - b).neg() + 0 * b.sum())
    outcome = applied(rewrite, lambda x, y: x + 1 + y, R(3), R(3))
    assert [x.handles for x in outcome.edits] == [{1}]


def test_a_condition_may_choose_the_operands_order():
    rewrite = Rewrite("r", lambda x, s: x * s, lambda x, s: x / s**-1, lambda s: s.dim() == 0)
    assert names(applied(rewrite, lambda x: x.sum() * x, R(3)))[-1] == "div"


def test_a_replacement_may_hold_a_small_tensor():
    weights = torch.tensor([[1.0], [1.0], [1.0]])
    rewrite = Rewrite("r", lambda x: x.sum(1, keepdim=True), lambda x: x @ weights)
    assert names(applied(rewrite, lambda x: x.sum(1, keepdim=True), R(2, 3)))[-1] == "mm"


@pytest.mark.parametrize(
    ("rewrite", "words"),
    [
        (marked(lambda x: x.exp2().log()), "aten.log, which takes aten.exp where .* aten.exp2"),
        (marked(lambda x: x.exp().log() * 2), "has other=3 where the pattern has other=2"),
        (marked(lambda x: x.exp().log().tanh()), "aten.mul.Tensor, .* pattern has aten.tanh"),
        (marked(torch.exp, condition=lambda x: x.dim() > 1), r"condition is false .* f32\[3\]"),
        (marked(lambda x: x.cos().sin()), "recorded as aten.cos, aten.sin"),
        (marked(lambda x: x.t().t()), "no op at all"),
        (marked(lambda x: x.view(7, 11)), "runs neither on made-up tensors .* example="),
    ],
)
def test_a_miss_is_explained(rewrite, words):
    (miss,) = applied(rewrite, lambda x: x.exp().log() * 3, R(3)).misses.values()
    assert re.search(words, miss), miss
    assert "nearest" not in miss or "x.exp().log() * 3" in miss


def test_an_example_lets_a_fussy_pattern_run():
    def pattern(x, w):
        return (x @ w).view(7, 11).relu()

    x, w = R(1, 5), R(5, 77)
    assert applied(marked(pattern, example=(x, w)), pattern, x, w).edits


@pytest.mark.parametrize(
    ("pattern", "replacement", "words"),
    [
        (torch.exp, lambda x: x.sum(), r"returns f32\[\] where the pattern returns f32\[3\]"),
        (torch.exp, lambda x: x.double(), r"returns f64\[3\] where"),
        (torch.exp, lambda x: 0, "returns 0 where"),
        (torch.exp, lambda x: None, "returns None where"),
        (torch.exp, lambda x: (x, x), r"returns f32\[3\], f32\[3\] where"),
        (torch.exp, lambda x: x.expo(), r"raised AttributeError(.|\n)*lambda x: x.expo\(\)"),
        (torch.exp, lambda x: x + x.sum().item(), "reads a tensor's values"),
        (torch.exp, lambda x: torch.rand_like(x), "random numbers"),
        (torch.exp, lambda x: x + BIG[:3], "not one of its arguments"),
        (torch.exp, lambda x, y: x, r"takes \(x, y\), and its pattern takes \(input\)"),
        (torch.exp, "relu", "is a str"),
        (lambda x: x.expo(), torch.exp, "pattern of the rewrite 'r' raised AttributeError"),
        (lambda x: None, torch.exp, "returns None, not a tensor"),
        (lambda x, y: x.exp(), lambda x: x, "takes y itself"),
        (lambda *x: x[0], torch.exp, "needs a named parameter"),
    ],
)
def test_a_faulty_rewrite_is_refused(pattern, replacement, words):
    with pytest.raises(PassError, match=words):
        applied(Rewrite("r", pattern, replacement), torch.exp, R(3))


BIG = torch.zeros(100)


def eliminate_duplicates(graph):
    seen = {}
    for op in graph.ops:
        first = seen.setdefault((op.name, op.args, *op.kwargs.items()), op)
        graph.replace(op, first.results)


def test_a_function_removes_duplicates_and_keeps_their_sources():
    outcome = applied(eliminate_duplicates, lambda x: x.exp().sin() + x.exp().sin(), R(3))
    assert [op.handles for op in outcome.graph.ops] == [(0, 2), (1, 3), (4,)]


def test_a_function_wraps_values_and_inputs():
    def wrap(graph):
        for value in (*graph.inputs, *(op.result for op in graph.find("exp", "aten.add"))):
            graph.replace(value, graph.call(torch.clamp, value, min=-1e9))
        assert [x.name for x in graph.users(graph.inputs[0])] == ["aten.clamp"]
        assert graph.producer(graph.outputs[0]) is graph.ops[-1] and "aten::clamp" in repr(graph)

    outcome = applied(wrap, lambda x: x.exp() + x, R(3))
    assert names(outcome) == ["clamp", "exp", "clamp", "add", "clamp"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda g: g.ops[9], r"raised IndexError(.|\n)*g.ops\[9\]"),
        (lambda g: g.ops[1:], "returned a list"),
        (lambda g: g.replace(g.ops[0], 1), "1 was given where a value"),
        (lambda g: g.replace(g.ops[0], g.call(torch.sum, g.ops[0])), r"f32\[\] for one of"),
        (lambda g: g.replace(g.ops[0], g.ops[-1]), "comes after the old one and cannot be moved"),
        ("cse", r"stage.apply\(\)"),
    ],
)
def test_a_faulty_function_is_refused(function, words):
    with pytest.raises(PassError, match=words):
        applied(function, lambda x: x.exp() + torch.rand_like(x), R(3))


TRUE_REWRITES = [
    Rewrite("cancel", lambda x: -(-x), lambda x: x),  # noqa: B002
    Rewrite("swap", lambda a, b: a + b, lambda a, b: b + a),
    Rewrite("distribute", lambda a, b, c: (a + b) * c, lambda a, b, c: a * c + b * c),
    Rewrite("pair", lambda x: (x.sin(), -x), lambda x: (-(-x).sin(), x * -1)),
    Rewrite("share", lambda x, a, b: (x * a, x + b), lambda x, a, b: (a * x + 0 * b.sum(), b + x)),
    Rewrite(
        "transpose", lambda a, b: a @ b, lambda a, b: (b.mT @ a.mT).mT, lambda a, b: b.dim() > 1
    ),
    eliminate_duplicates,
]
STEPS = [
    *(lambda a, b: a + b, lambda a, b: a * b, lambda a, b: -a, lambda a, b: a.sin()),
    *(lambda a, b: a.reshape(-1).neg().view(a.shape), lambda a, b: a.sum(-1, keepdim=True) + b),
    *(lambda a, b: a.expand(3, 3) @ b.expand(3, 3), lambda a, b: a.t(), lambda a, b: a * 0.5),
]


@pytest.mark.parametrize("seed", range(12))
def test_true_rewrites_keep_a_random_graphs_results(seed):
    def model(*values):
        values, choose = list(values), random.Random(seed).choice
        for _ in range(16):
            values.append(choose(STEPS)(choose(values[-3:]), choose(values)))
        return tuple(values[-4:])

    passes = random.Random(seed).choices(TRUE_REWRITES, k=4) + TRUE_REWRITES[1:2]
    assert applied(passes, model, R(3, 3).double(), R(3, 1).double(), R(1, 3).double()).edits
