"""A figure says nothing false: what is folded is alike, and no call or tensor is lost."""

import random

import pytest
import torch
from drawing.pictures import Picture, traced
from torch import nn
from torch.nn import functional

import explorer

X = torch.randn(1, 2, 4, 4, generator=torch.Generator().manual_seed(0))
STEPS = {
    "causal": lambda y, x: functional.scaled_dot_product_attention(y, x, x, is_causal=True),
    "full": lambda y, x: functional.scaled_dot_product_attention(y, x, x),
    "lower mask": lambda y, x: y * torch.ones(4, 4).tril() + x,
    "upper mask": lambda y, x: y * torch.ones(4, 4).triu() + x,
    "rows": lambda y, x: y.softmax(2) + x,
    "columns": lambda y, x: y.softmax(3) + x,
    "y - x": lambda y, x: y - x,
    "x - y": lambda y, x: x - y,
    "transposed": lambda y, x: x - y.transpose(2, 3),
    "halved": lambda y, x: y * 0.5 + x,
    "doubled": lambda y, x: y * 2.0 + x,
}


class Block(nn.Module):
    def __init__(self, step, inner=None):
        super().__init__()
        self.inner, self.step = inner or nn.Linear(4, 4), step

    def forward(self, x):
        return STEPS[self.step](self.inner(x), x)


class Calls(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def labels(figure):
    return [node.label for node in figure.nodes]


def random_model(chance, depth):
    """Runs of copies, among which some differ in one step."""
    if not depth:
        return nn.Linear(4, 4)
    seed, usual = chance.random(), chance.choice(list(STEPS))
    blocks = []
    for _ in range(chance.randint(2, 4)):
        step = usual if chance.random() < 0.75 else chance.choice(list(STEPS))
        inner = random.Random(seed if chance.random() < 0.8 else chance.random())
        blocks.append(Block(step, random_model(inner, depth - 1)))
    return nn.Sequential(*blocks)


@pytest.mark.parametrize("seed", range(16))
def test_unfolding_a_random_models_figure_gives_back_its_graph(seed):
    chance = random.Random(seed)
    model = random_model(chance, chance.randint(1, 2))
    computation = explorer.trace(model, X)
    flat = computation.draw(fold=False, depth=9, wrap=False)
    figure = computation.draw(depth=chance.choice([None, 1, 2, 9]))
    homes = {op: node.id for node in figure.nodes for op in node.ops}
    assert sorted(op for node in figure.nodes for op in node.ops) == sorted(homes)
    assert sorted(homes) == list(range(len(computation.graph.ops)))

    repeats = [x for x in (*figure.nodes, *figure.clusters) if x.kind == "repeat"]
    copies = [[model.get_submodule(path) for path in x.modules] for x in repeats]
    for first, *others in copies:
        steps = [[x.step for x in copy.modules() if isinstance(x, Block)] for copy in others]
        assert steps == [[x.step for x in first.modules() if isinstance(x, Block)]] * len(others)

    ops = {node.id: node.ops[-1] for node in flat.nodes if node.ops}
    order = [node.id for node in figure.nodes]
    expected = set()
    for a, b in ((ops[a], ops[b]) for a, b, _ in flat.edges if a in ops and b in ops):
        if order.index(homes[a]) < order.index(homes[b]):
            expected.add((homes[a], homes[b]))
        elif homes[a] != homes[b]:  # from one copy to the next, which is what "×" means
            assert any({a, b} <= set(repeat.ops) for repeat in repeats)
    inner = set(homes.values())
    assert {(a, b) for a, b, _ in figure.edges if a in inner and b in inner} == expected


@pytest.mark.parametrize("step", STEPS)
def test_a_block_folds_with_its_like_and_with_no_other(step):
    for other in list(STEPS)[list(STEPS).index(step) :]:
        model = nn.Sequential(Block(step), Block(other))
        figure = explorer.trace(model, X).draw(depth=1, wrap=False)
        assert ("Block ×2" in labels(figure)) == (other == step), other


def test_blocks_of_other_sizes_say_so():
    def block(width):
        return Block("y - x", nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4)))

    model = nn.Sequential(nn.Sequential(block(8), block(16), block(32)), nn.Tanh())
    picture = Picture(explorer.trace(model, X).draw(depth=1))
    assert picture.node("Block ×3") == ["Block ×3", "[0]", "sizes differ"]


def test_each_call_of_a_module_shows():
    def loops(self, x):
        for layer in [self.conv] * 3 + [self.pool] * 2:
            x = layer(x)
        return x

    model = Calls(loops, conv=nn.Conv2d(2, 2, 1), pool=nn.MaxPool2d(2))
    assert labels(explorer.trace(model, X).draw(depth=1))[1:-1] == [
        "Conv 1×1, 2 ×3",
        *["MaxPool 2×2, /2"] * 2,  # on two sizes
    ]
    siamese = Calls(lambda self, a, b: self.enc(a) - self.enc(b), enc=nn.Linear(4, 4))
    assert labels(explorer.trace(siamese, X, X + 1).draw()).count("Linear 4") == 2


@pytest.mark.parametrize("method", ["__call__", "forward", "encode"])
def test_a_module_keeps_its_ops_whichever_way_it_is_entered(method):
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 3)

        def encode(self, x):
            return self.fc(x).tanh()

        def forward(self, x):
            return self.encode(x)

    model = Calls(lambda self, x: getattr(self.coder, method)(x).sin(), coder=Coder())
    assert labels(explorer.trace(model, X).draw(focus="coder"))[1:-1] == ["Linear 3", "Tanh"]


def test_each_tensor_between_two_modules_is_an_edge_with_the_shape_that_python_passed():
    def tag(self, x):
        states, (last, _) = self.rnn(x)
        return self.att(states, last.transpose(0, 1), last.transpose(0, 1), need_weights=False)[0]

    rnn, att = nn.LSTM(6, 8, batch_first=True), nn.MultiheadAttention(8, 2, batch_first=True)
    model = Calls(tag, rnn=rnn, att=att).eval()
    figure = explorer.trace(model, torch.randn(2, 5, 6)).draw(collapse=["rnn", "att"])
    between = [edge.shape for edge in figure.edges if edge[:2] == ("n1", "n2")]
    assert sorted(between) == ["2×1×8", "2×5×8"]
    assert list(Picture(figure).faults()) == []


def test_running_statistics_are_not_called_weights():
    picture = Picture(explorer.trace(nn.Sequential(nn.BatchNorm2d(2)).eval(), X).draw())
    assert picture.node("BatchNorm") == ["BatchNorm", "0.weight, bias"]


def linears(*sizes):
    return {f"l{n}": nn.Linear(*pair) for n, pair in enumerate(sizes)}


def convolutions(count):
    return {f"c{n}": nn.Conv2d(2, 2, 1) for n in range(count)}


def attend(x):
    return functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("name", "function", "parts"),
    [
        ("Feed-forward", lambda m, x: m.l1(m.l0(x).relu()), linears((4, 8), (8, 4))),
        (
            "Feed-forward",
            lambda m, x: m.l2(m.l0(x).sigmoid() * m.l1(x)),
            linears((4, 8), (4, 8), (8, 4)),
        ),
        ("Calls", lambda m, x: m.l0(x) + 2 * m.l2(m.l1(x)), linears((4, 4), (4, 1), (1, 4))),
        ("Calls", lambda m, x: m.l1(m.l0(x).relu()), linears((4, 2), (2, 4))),
        ("Calls", lambda m, x: m.l0(x).relu() * m.l1(x), linears((4, 8), (4, 8))),
        ("Residual block", lambda m, x: m.c1(m.c0(x).relu()) + x, convolutions(2)),
        ("Calls", lambda m, x: m.c0(x) + m.c1(x), convolutions(2)),
        ("Calls", lambda m, x: m.c1(attend(y := m.c0(x) + x) + y), convolutions(2)),
        ("Attention", lambda m, x: m.l1(attend(m.l0(x))), linears((4, 4), (4, 4))),
        ("Calls", lambda m, x: torch.cat([x.sin(), x.cos()]), {}),
        ("Calls", lambda m, x: m.l0(x).softmax(-1).topk(2)[0], linears((4, 4))),
    ],
)
def test_a_conventional_name_needs_an_exact_match(name, function, parts):
    model = nn.Sequential(Calls(function, **parts))
    assert labels(explorer.trace(model, X).draw(style="paper", collapse="0"))[1] == name


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("words", ["masked", "with bias", "masked, with bias"])
def test_a_bias_is_not_called_a_mask(words, is_fused):
    def forward(self, x):
        mask = torch.zeros(4, 4).masked_fill(torch.ones(4, 4).triu(1) > 0, -torch.inf)
        bias = self.table(torch.arange(4))
        term = {"masked": mask, "with bias": bias}.get(words, mask + bias)
        if is_fused:
            return functional.scaled_dot_product_attention(x, x, x, term)
        return (x @ x.mT + term).softmax(-1) @ x

    figure = explorer.trace(Calls(forward, table=nn.Embedding(4, 4)), X).draw()
    assert f"2 heads, {words}" in Picture(figure).texts


def test_an_edge_has_the_shape_that_enters_the_next_layer():
    def forward(self, x):
        rows = self.pool(self.conv(x).relu()).tanh().flatten(1)
        return functional.conv2d(self.fc(rows).sin().view(1, 2, 3, 3), self.conv.weight)

    parts = {"conv": nn.Conv2d(2, 2, 1), "pool": nn.MaxPool2d(2), "fc": nn.Linear(8, 18)}
    figure = explorer.trace(Calls(forward, **parts), X).draw(hide=["pool"])
    names = {node.id: node.label for node in figure.nodes}
    leaving = {names[edge.source]: edge.shape for edge in figure.edges}
    assert (leaving["ReLU"], leaving["Tanh"], leaving["Sin"]) == ("1×2×2×2", "1×8", "1×2×3×3")


def test_a_focused_module_returns_its_own_shape_and_hidden_weights_go_with_their_layer():
    inner = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 8))
    model = Calls(lambda self, x: self.inner(x).view(8, 2, 4).mT.softmax(-1), inner=inner)
    figure = explorer.trace(model, X).draw(focus="inner", hide="inner.1")
    assert figure.edges[-1].shape == "1×2×4×8" and Picture(figure).node("Tanh") == ["Tanh"]


def test_an_open_block_of_a_large_graph_shows_its_scale_factors():
    model = nn.Sequential(*(Block("halved") for _ in range(20)))
    assert "Mul 0.5" in labels(explorer.trace(model, X).draw(expand="0"))
    scaled = explorer.trace(lambda x: torch.add(x, x.sin(), alpha=3), X)
    assert "Add, alpha 3" in Picture(scaled.draw()).texts


def test_learned_inputs_are_drawn():
    figure = traced("vit").draw()
    inputs = [node.label for node in figure.nodes if node.kind == "input"]
    assert inputs == ["x", "class_token", "pos_embedding"]


def test_a_linear_layer_folds_whether_or_not_its_input_is_contiguous():
    model = nn.Sequential(*(Block("halved") for _ in range(3)))
    figure = explorer.trace(Calls(lambda m, x: m.model(x.transpose(1, 2)), model=model), X)
    assert "Block ×3" in Picture(figure.draw(depth=1)).texts
