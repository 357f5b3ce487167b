import dataclasses
import re

import networkx
import pytest
import torch
from drawing.pictures import Picture, traced
from torch import nn

import explorer
from explorer.drawing import FitWarning

RESIDUAL_SUMS = {"resnet18": 1, "gpt2": 2, "vit": 2, "bert": 2, "llama": 2, "mobilenet": 1}
RESIDUAL_SUMS["mixtral"] = 2
OTHERS = ("unet", "training", "inception", "lstm", "densenet", "t5", "resnet50", "clip", "decode")


IN_BOTH_STYLES = ("resnet50", "vit", "gpt2", "llama", "t5", "unet", "mixtral", "clip", "decode")


@pytest.mark.xdist_group("gallery")  # so that each model is traced once
@pytest.mark.parametrize(
    ("name", "style"),
    [*((x, "code") for x in (*RESIDUAL_SUMS, *OTHERS)), *((x, "paper") for x in IN_BOTH_STYLES)],
)
@pytest.mark.parametrize(
    ("fit", "width", "height", "font"), [("slide", 960, 540, 16), ("column", 234, 648, 7)]
)
@pytest.mark.long_cases("-paper|densenet|clip", but="slide.*gpt2")
def test_a_model_fits_with_readable_text_and_a_block_open(name, fit, width, height, font, style):
    figure = traced(name).draw(fit=fit, style=style)
    picture = Picture(figure)
    assert picture.root.get("width") == f"{width}pt"
    assert picture.root.get("viewBox").split()[2] == str(width)
    assert float(picture.root.get("height").removesuffix("pt")) <= height
    assert picture.least_font >= font
    assert len(picture.groups("node")) >= (6 if name == "lstm" else 12)
    assert list(picture.faults()) == []
    assert picture.missing_edges() == []
    assert name in ("training", "lstm", "densenet") or not picture.groups("stub")
    flow = networkx.DiGraph(edge[:2] for edge in figure.edges)
    assert networkx.is_weakly_connected(flow)
    if name in RESIDUAL_SUMS:
        [block] = [cluster for cluster in figure.clusters if cluster.kind == "repeat"]
        sums = [x.id for x in figure.nodes if x.label == "Add" and set(x.ops) <= set(block.ops)]
        assert len(sums) == RESIDUAL_SUMS[name]
        for first, second in map(flow.predecessors, sums):
            assert networkx.has_path(flow, first, second) or networkx.has_path(flow, second, first)


@pytest.mark.parametrize(
    ("pattern", "change", "fault"),
    [
        (r">ReLU<", ">ReLU with far too many words for its box<", "crosses a box"),
        (r'viewBox="0 0 960', 'viewBox="0 0 500', "is clipped"),
        (
            r'(<rect class="shape"[^>]* height=")',
            r"\g<1>1",
            "overlaps",
        ),
        (r'(class="edge".*?<path [^>]*? d=")', r"\1M0,200L960,200", "an edge runs through"),
    ],
)
def test_the_check_for_overlaps_notices_a_spoiled_figure(pattern, change, fault):
    figure = traced("resnet18").draw(fit="slide")
    spoiled = re.sub(pattern, change, figure.to_svg(), flags=re.DOTALL)
    assert any(
        fault in found for found in Picture(dataclasses.replace(figure, svg=spoiled)).faults()
    )


def test_a_long_chain_wraps_into_rows_or_columns():
    model = nn.Sequential(*(nn.Linear(8 + i, 9 + i) for i in range(20)))
    computation = explorer.trace(model, torch.randn(1, 8))
    for direction, across in (("down", "x"), ("right", "y")):
        figure = computation.draw(fit="slide", direction=direction)
        size = "width" if across == "x" else "height"
        middles = {round(getattr(x.box, across) + getattr(x.box, size) / 2) for x in figure.nodes}
        assert len(figure.nodes) == 22 and 2 < len(middles) < 8
        assert figure.min_font >= 16
    assert len({round(x.box.y) for x in computation.draw(wrap=False).nodes}) == 22


def test_a_size_and_a_font_of_ones_own():
    figure = traced("resnet18").draw(fit=(500, 400), min_font=11, title="ResNet-18")
    picture = Picture(figure)
    assert (figure.width, figure.height) == (500, 400)
    assert picture.least_font >= 11 and "ResNet-18" in picture.texts
    assert list(picture.faults()) == []


def test_a_figure_that_cannot_fit_says_what_to_fold():
    with pytest.warns(FitWarning, match=r"not 16\..*collapse=\['layer\d'.*focus=") as caught:
        figure = traced("resnet18").draw(fit="slide", expand="*")
    assert caught[0].filename == __file__ and figure.advice == str(caught[0].message)
    assert (figure.width, figure.height) == (960, 540)
    assert list(Picture(figure).faults()) == []


def test_layout_has_a_time_limit(monkeypatch):
    computation = traced("resnet18")
    monkeypatch.setenv("EXPLORER_LAYOUT_SECONDS", "0.001")
    with pytest.raises(explorer.ExplorerError, match=r"did not finish.*depth=.*LAYOUT_SECONDS"):
        computation.draw()
