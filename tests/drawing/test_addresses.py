"""All that is drawn can be labelled, coloured, hidden or grouped, by its path or by its name."""

import pytest
import torch
from drawing.pictures import SVG, Picture, traced
from torch import nn
from torch.nn import functional

import explorer


def labels(figure):
    return [node.label for node in figure.nodes]


def fills(figure):
    pairs = zip(figure.nodes, Picture(figure).groups("node"), strict=True)
    by_id = {x.get("data-id"): x.findall(SVG + "rect")[-1].get("fill") for _, x in pairs}
    return {node.label: by_id[node.id] for node in figure.nodes}


def named_edges(figure):
    names = {node.id: node.label for node in figure.nodes}
    return {(names[a], names[b]): shape for a, b, shape in figure.edges}


def swish(x):
    return x / (1 + (-x).exp())


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.flatten, self.fc, self.mean = nn.Flatten(2), nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, image, offset):
        hidden = functional.relu(self.fc(self.flatten(image)))
        pooled = functional.relu(swish(hidden).mean(1) + offset)
        return {"mean": self.mean(pooled), "pooled": pooled}


@pytest.fixture(scope="module")
def pooler():
    return explorer.trace(Pooler(), torch.randn(4, 5, 2, 3), torch.randn(4, 8))


@pytest.mark.parametrize(
    ("key", "replaced"),
    [
        *((key, ["ReLU", "ReLU"]) for key in ("ReLU", "relu", "F.relu", "torch.relu")),
        ("relu#2", ["ReLU"]),
        ("Mean", ["Mean"]),
        ("mean#1", ["Mean"]),
        ("mean", ["Linear 3"]),  # a path goes before a name
        ("output:mean", ["mean"]),
        ("Linear 8", ["Linear 8"]),
        ("Linear", ["Linear 8", "Linear 3"]),
        ("+", ["Add"]),
        ("offset", ["offset"]),
    ],
)
def test_a_label_finds_its_nodes(pooler, key, replaced):
    before, after = labels(pooler.draw()), labels(pooler.draw(labels={key: "Mine"}))
    assert [old for old, new in zip(before, after, strict=True) if new == "Mine"] == replaced


@pytest.mark.parametrize("name", ["pooler", "gpt2"])
def test_the_paths_of_each_part_address_it(pooler, name):
    computation = pooler if name == "pooler" else traced(name)
    plain = computation.draw(wrap=False)
    parts = [*plain.nodes, *plain.clusters]
    chosen = {path: f"Part {part.id}" for part in parts for path in part.paths}
    named = computation.draw(wrap=False, labels=chosen)
    for part in (*named.nodes, *named.clusters):
        assert part.label.partition(" ×")[0] == f"Part {part.id}"
    assert len(named.nodes) == len(plain.nodes)


def test_a_label_keeps_the_nodes_colour_and_is_itself_a_name(pooler):
    figure = pooler.draw(labels={"fc": "Mixer", "Mean": "Pool"}, colors={"Pool": "gold"})
    assert fills(figure)["Mixer"] == fills(pooler.draw())["Linear 8"]
    assert fills(figure)["Pool"] == "#ffd700"


def test_ops_inputs_outputs_and_functions_are_hidden(pooler):
    figure = pooler.draw(hide=["F.relu", "offset", "pooled", "swish()"])
    assert labels(figure) == ["image", "Linear 8", "Mean", "Add", "Linear 3", "mean"]
    assert len(figure.edges) == 5


def test_a_group_takes_ops_inputs_and_outputs_in_one_frame(pooler):
    figure = pooler.draw(groups={"Shift": ["offset", "Mean", "relu#2", "pooled"]})
    [frame] = [x.box for x in figure.clusters if x.label == "Shift"]
    inside = [x for x in figure.nodes if frame.x < x.box.x < frame.right]
    inside = [x.label for x in inside if frame.y < x.box.y < frame.bottom]
    assert sorted(inside) == ["Add", "Mean", "ReLU", "offset", "pooled"]


@pytest.mark.parametrize("direction", ["down", "right"])
def test_an_edge_is_labelled_coloured_and_hidden(pooler, direction):
    figure = pooler.draw(
        direction=direction,
        labels={"relu#2 -> mean": "features", ("image", "fc"): "pixels"},
        colors={"relu#2 -> *": "red"},
        hide=["offset -> Add"],
    )
    picture = Picture(figure)
    assert {"features", "pixels, 4×5×6"} <= set(picture.texts)
    assert [x.find(SVG + "path").get("stroke") for x in picture.groups("edge")].count(
        "#ff0000"
    ) == 2
    assert ("offset", "Add") not in named_edges(figure) and list(picture.faults()) == []
    with pytest.raises(explorer.ExplorerError, match="no edge goes from"):
        pooler.draw(labels={"fc -> image": "backwards"})


def test_naming_something_shows_it(pooler):
    assert "To rows" in labels(pooler.draw(labels={"flatten": "To rows"}))
    resnet = traced("resnet18")
    named = {"layer3.1.bn2": "Norm here", "layer2.0.add": "Sum here", "2 BasicBlocks": "Stage"}
    assert {"Norm here", "Sum here", "Stage"} <= set(Picture(resnet.draw(labels=named)).texts)
    with pytest.warns(UserWarning, match="'layer3.1.bn2' is not drawn"):
        resnet.draw(labels={"layer3.1.bn2": "Norm"}, collapse="layer3")


def test_hiding_keeps_a_fold_and_the_names_of_its_blocks():
    figure = traced("bert").draw(hide=["*.LayerNorm", "*.key"], style="paper")
    assert "Transformer block ×12" in Picture(figure).texts
    assert not [x for x in Picture(traced("bert").draw(hide="*.LayerNorm")).texts if "Norm" in x]


def test_a_hidden_residual_sum_leaves_a_chain():
    figure = traced("gpt2").draw(hide="transformer.h.*.add")
    assert [x.label for x in figure.clusters if x.kind == "repeat"] == ["GPT2Block ×12"]
    assert len(figure.edges) == len(figure.nodes) - 1


def test_each_phase_of_a_layer_has_its_own_name():
    found = labels(traced("training").draw(labels={"fc1": "Input layer", "Update": "SGD"}))
    assert [found.count(x) for x in ("Input layer", "∂ Input layer", "SGD")] == [1, 1, 3]


def test_the_author_chooses_the_callouts():
    def anchors(callouts):
        picture = Picture(traced("resnet18").draw(callouts=callouts, depth=1))
        assert list(picture.faults()) == []
        return [x.get("data-module") for x in picture.groups("anchor")]

    chosen = ["layer2.0", "layer3.1", "layer4.0"]
    assert anchors(chosen) == chosen
    assert not Picture(traced("gpt2").draw(fit="page", callouts=[])).groups("anchor")
    [fold] = Picture(traced("gpt2").draw(callouts="transformer.h.5")).lines("anchor")
    assert fold[0] == "GPT2Block ×12"


def test_an_oval_in_a_callout_is_addressed_by_its_name():
    figure = traced("llama").draw(fit="slide", labels={"position_embeddings": "cos, sin"})
    assert ["cos, sin"] in Picture(figure).lines("port")


def test_sizes_are_named_or_left_out():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 768)

        def forward(self, x, y):
            return torch.cat([self.fc(x), y], 1)

    x, y = torch.randn(2, 5, 4), torch.randn(2, 1, 768)
    computation = explorer.trace(Tagger(), explorer.dynamic(x, B=0, T=1), explorer.dynamic(y, B=0))

    def shapes(**options):
        return [edge.shape for edge in computation.draw(**options).edges]

    assert shapes() == ["B×T×4", "B×T×768", "B×1×768", "B×(T+1)×768"]
    assert shapes(batch=False) == ["T×4", "T×768", "1×768", "(T+1)×768"]
    assert shapes(shapes=False) == [""] * 4
    with pytest.raises(explorer.ExplorerError, match="named T is 5 in x and 1 in y"):
        explorer.trace(Tagger(), explorer.dynamic(x, T=1), explorer.dynamic(y, T=1))
    with pytest.raises(explorer.ExplorerError, match="both B and N"):
        explorer.dynamic(x, B=0, N=-3)


def test_frozen_and_trainable_weights_are_marked():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(8)))
    x = torch.randn(1, 8)
    assert "trainable" not in explorer.trace(model, x).draw().to_svg()
    assert "trainable" in explorer.trace(model, x).draw(mark_frozen=True).to_svg()
    model[:7].requires_grad_(False)
    computation = explorer.trace(model, x)
    figure = computation.draw(depth=1)
    assert Picture(figure).lines("legend") == [["Weights", "frozen", "trainable"]]
    frozen, trained = (x for x in figure.to_dot().splitlines() if "Linear" in x)
    assert "×7" in frozen and "frozen" in frozen and "trainable" in trained
    assert "frozen" not in computation.draw(mark_frozen=False).to_svg()
