"""A figure's edges, ports and captions say what the model does, also where ops are left out."""

import pytest
import torch
from drawing.pictures import Picture
from drawing.test_truth import Calls, X, labels, linears
from torch import nn
from torch.nn import functional

import explorer

TOKENS = torch.zeros(2, 5, 4)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 4), nn.Linear(6, 4)

    def forward(self, maps):
        return self.a(maps[0]) + self.b(maps[1]).relu()


@pytest.mark.parametrize("pack", [tuple, list, lambda x: dict(enumerate(x))])
def test_each_tensor_of_an_argument_has_its_own_port_in_a_callout(pack):
    back = Calls(lambda m, x: pack([y := m.l0(x), m.l1(y)]), **linears((4, 8), (8, 6)))
    model = Calls(lambda m, x: m.head(m.back(x)), back=back, head=Head())
    picture = Picture(explorer.trace(model, X).draw(callouts="head", collapse="back"))
    assert {"maps[0]", "maps[1]"} <= set(picture.texts) and list(picture.faults()) == []


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_view_that_the_reader_undoes_is_one_edge_and_splits_no_fold(is_shared):
    blocks = [Calls(lambda m, x: x + m.l0(x).relu(), **linears((8, 8))) for _ in range(4)]
    model = nn.Sequential(nn.Linear(4, 8), *(blocks[:1] * 4 if is_shared else blocks))
    computation = explorer.trace(model, TOKENS)
    figure = computation.draw(depth=0)
    assert labels(figure)[1:-1] == ["Linear 8", "Calls ×4"]
    assert [edge.shape for edge in figure.edges] == ["2×5×4", "2×5×8", "2×5×8"]
    assert {edge.shape for edge in computation.draw(depth=2).edges} == {"2×5×4", "2×5×8"}


@pytest.mark.parametrize(
    ("caption", "adjust"),
    [
        ("2 heads, with bias", lambda m, scores: scores - m.table.weight),
        ("2 heads, masked", lambda m, scores: scores - 1e4 * torch.ones(4, 4).triu(1)),
        ("2 heads", lambda m, scores: scores - scores.amax(-1, keepdim=True)),
    ],
)
def test_what_is_subtracted_from_the_scores_is_named(caption, adjust):
    model = Calls(lambda m, x: adjust(m, x @ x.mT).softmax(-1) @ x, table=nn.Embedding(4, 4))
    assert caption in Picture(explorer.trace(model, X).draw()).texts


@pytest.mark.parametrize(("factor", "words"), [(torch.tensor(4.0), "× factor"), (4.0, "× 4")])
def test_a_closed_layer_shows_its_scale_factor(factor, words):
    class ScaledEmbedding(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * self.factor

    layer = ScaledEmbedding(9, 4)
    layer.factor = nn.Buffer(factor) if torch.is_tensor(factor) else factor
    figure = explorer.trace(nn.Sequential(layer), torch.zeros(2, 5).long()).draw(collapse="0")
    assert Picture(figure).node("Embedding 4") == ["Embedding 4", words, "0.weight"]


@pytest.mark.parametrize(("is_prescaled", "caption"), [(False, ["scale 0.0625"]), (True, [])])
def test_a_closed_attention_shows_an_unusual_scale_if_that_is_all_of_it(is_prescaled, caption):
    def attend(m, x):
        y = m.l0(x)
        query = y * 8 if is_prescaled else y
        return m.l1(functional.scaled_dot_product_attention(query, y, y, scale=0.0625))

    model = nn.Sequential(Calls(attend, **linears((4, 4), (4, 4))))
    figure = explorer.trace(model, X).draw(style="paper", collapse="0")
    assert Picture(figure).node("Attention") == ["Attention", "2 heads", *caption]


@pytest.mark.parametrize(("kind", "caption"), [(nn.Buffer, ["fixed"]), (nn.Parameter, [])])
def test_a_buffer_is_not_a_learned_input(kind, caption):
    model = Calls(lambda m, x: m.l0(x + m.table), **linears((4, 4)))
    model.table = kind(torch.ones(1, 5, 4))
    figure = explorer.trace(model, TOKENS).draw(batch=False)
    assert Picture(figure).node("table") == ["table", *caption]
    assert {edge.shape for edge in figure.edges} == {"5×4"}


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        (lambda m, x: torch.add(m.l0(x), m.l1(x), alpha=0.1), ["Linear 4"]),
        (lambda m, x: 2 * m.l1(x) + m.l0(x), ["Linear 4"]),
        (lambda m, x: m.l0(x).relu() * m.l1(x), ["Linear 4", "ReLU"]),
        (lambda m, x: m.l0(x + m.l1(x)), ["Linear 4"]),
    ],
)
def test_a_hidden_parallel_branch_leaves_no_identity_path(function, shown):
    computation = explorer.trace(Calls(function, **linears((4, 4), (4, 4))), TOKENS)
    figure = computation.draw(hide="l1")
    assert labels(figure)[1:-1] == shown and len(figure.edges) == len(shown) + 1
    covered = sorted(op for node in figure.nodes for op in node.ops)
    assert covered == list(range(len(computation.graph.ops)))


def test_edges_run_through_a_hidden_layer_that_is_no_parallel_branch():
    model = Calls(lambda m, x, t: (y := m.l0(x)) + y.sin() + m.l1(t), **linears((4, 4), (4, 4)))
    figure = explorer.trace(model, TOKENS, TOKENS + 1).draw(hide=["l0", "l1"])
    assert labels(figure)[2:-1] == ["Sin", "Add", "Add"] and len(figure.edges) == 6


def test_a_star_hides_the_members_of_a_list():
    model = Calls(lambda m, x: m.blocks[0](x).sin(), blocks=nn.ModuleList([nn.Linear(4, 4)]))
    assert labels(explorer.trace(model, X).draw(hide="*"))[1:-1] == ["Sin"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labels": {"0": "$\nu$"}}, "raw string"),
        ({"title": "$x$ and $a + \nabla f$"}, "raw string"),
        ({"colors": {"0": "none"}}, "transparent"),
        ({"groups": {"G": []}}, "nothing in 'G'"),
        ({"hide": {"0": False}}, "or a list of them"),
    ],
)
def test_an_option_that_cannot_be_meant_is_refused(options, words):
    with pytest.raises(explorer.ExplorerError, match=words):
        explorer.trace(nn.Sequential(nn.Linear(4, 4)), X).draw(**options)


@pytest.mark.parametrize("label", ["$a$\nand$b$", "$5\nor $6"])
def test_a_line_break_outside_math_stays(label):
    assert label in labels(explorer.trace(nn.Sequential(nn.Tanh()), X).draw(labels={"0": label}))


def test_paper_style_spells_a_head_and_an_oval_in_words():
    def forward(m, x):
        turn, x = m.rotary_emb(x), x.sin()
        return m.head(m.l0(x).relu() * turn).cos()

    head = type("LRASPPHead", (Calls,), {})(lambda m, x: x.tanh().exp())
    model = Calls(forward, rotary_emb=nn.Linear(4, 4), head=head, **linears((4, 4)))
    options = {"groups": {"G": ["l0", "mul"]}, "callouts": "G", "collapse": "head"}
    texts = Picture(explorer.trace(model, X).draw(style="paper", **options)).texts
    assert {"LRASPP head", "rotary emb"} <= set(texts)
