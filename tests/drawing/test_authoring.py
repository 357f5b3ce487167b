"""The author's own labels, colours and groups, figures side by side, and TikZ and PowerPoint."""

import io
import re

import pptx
import pytest
import torch
from drawing.pictures import SVG, Picture, traced
from torch import nn

import explorer

AWKWARD = r"50% of $x_1^2$ & {\input{b}} <#~>"


def labels(figure):
    return [node.label for node in figure.nodes]


def fills(figure):
    pairs = zip(Picture(figure).lines(), Picture(figure).groups("node"), strict=True)
    return {lines[0]: node.findall(SVG + "rect")[-1].get("fill") for lines, node in pairs if lines}


def test_labels_and_colours_take_paths_with_wildcards():
    names = {"transformer.h.*": "Decoder", "*.attn": "Self-attention", "logits": "Scores"}
    figure = traced("gpt2").draw(labels=names, colors={"*.mlp": "#CDE", "lm_head": "Gold"})
    texts = Picture(figure).texts
    assert {"Decoder ×12", "Self-attention", "Scores", "LayerNorm"} <= set(texts)
    assert fills(figure)["Linear 3072"] == "#ccddee" and fills(figure)["Linear 50257"] == "#ffd700"


def test_a_copy_that_is_singled_out_leaves_its_stack():
    figure = traced("gpt2").draw(depth=2, colors={"transformer.h.3": "gold"})
    blocks = [x for x in labels(figure) if "Block" in x]
    assert blocks == ["GPT2Block ×3", "GPT2Block", "GPT2Block ×8"]


def test_a_hidden_module_is_bridged_and_a_group_is_framed():
    options = {"hide": ["*bn*", "maxpool"], "groups": {"Stem": ["conv1", "maxpool"]}}
    figure = traced("resnet18").draw(depth=1, **options)
    assert labels(figure)[:4] == ["x", "Conv 7×7, 64, /2", "ReLU", "BasicBlock ×2"]
    assert [edge[:2] for edge in figure.edges][:3] == [("n0", "n1"), ("n1", "n2"), ("n2", "n3")]
    assert [x.label for x in figure.clusters] == ["Stem"]
    assert list(Picture(figure).faults()) == []


def test_a_figure_can_flow_upwards():
    figure = traced("resnet18").draw(direction="up", depth=1)
    heights = [node.box.y for node in figure.nodes]
    assert heights == sorted(heights, reverse=True)


def test_figures_side_by_side_have_matching_nodes_level():
    first, last = nn.Linear(4, 8), nn.Linear(8, 2)
    models = (
        nn.Sequential(first, x, last)
        for x in (nn.ReLU(), nn.Sequential(nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 8)))
    )
    figures = [explorer.trace(x, torch.randn(1, 4)).draw(title="Model") for x in models]
    both = explorer.side_by_side(*figures, fit="slide")
    assert (both.width, both.height) == (960, 540) and Picture(both).least_font >= 16
    for label in ("Linear 8", "Linear 2", "output"):
        left, right, *_ = (node.box for node in both.nodes if node.label == label)
        assert left.centre[1] == pytest.approx(right.centre[1]) and left.right < right.x
    assert not [x for x in Picture(both).faults() if "wrong side" not in x]
    with pytest.raises(explorer.ExplorerError, match="two or more figures"):
        explorer.side_by_side(figures[0])


@pytest.fixture(scope="module")
def figure():
    return traced("gpt2").draw(fit="slide", labels={"lm_head": AWKWARD.replace("$", r"\$")})


def test_tikz_has_named_nodes_and_edges_between_them(figure, tmp_path):
    text = figure.save(tmp_path / "net.tex").read_text()
    names = set(re.findall(r"\] \(([\w-]+)\) at", text))
    ends = re.findall(r"([\w-]+)\.(?:north|south|east|west)\)", text)
    assert {"input-ids", "layernorm"} <= names and set(ends) <= names
    assert len(ends) == 2 * len(Picture(figure).groups("edge"))
    assert r"50\% of \$x\_1" in text and r"\input{b}" not in text and "family" not in text


def test_powerpoint_has_native_shapes_and_attached_connectors(figure):
    [slide] = pptx.Presentation(io.BytesIO(figure.to_bytes("pptx"))).slides
    texts = [x.text_frame.text for x in slide.shapes if x.has_text_frame]
    lines = [line for text in texts for line in text.split("\n") if line]
    assert sorted(lines) == sorted(Picture(figure).texts)
    ids = {str(shape.shape_id) for shape in slide.shapes}
    for end in ("stCxn", "endCxn"):
        attached = slide.element.xpath(f"//a:{end}/@id")
        assert len(attached) == len(Picture(figure).groups("edge")) and set(attached) <= ids
