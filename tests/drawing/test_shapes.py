"""The shapes that readers know, found from the structure of a graph."""

import pytest
import torch
from drawing.pictures import Picture, traced
from torch import nn

import explorer


def boxes(figure):
    return {node.module: node.box for node in figure.nodes}


def test_a_repeated_block_is_open_in_a_callout_beside_the_main_path():
    picture = Picture(traced("llama").draw(fit="slide"))
    [block] = picture.figure.clusters
    assert picture.lines("anchor") == [["LlamaDecoderLayer ×32", "layers.0–31"]]
    outside = [node.box for node in picture.figure.nodes if not set(node.ops) & set(block.ops)]
    assert max(box.right for box in outside) < block.box.x
    assert ["position_embeddings"] in picture.lines("port")


@pytest.mark.parametrize("fit", [None, "slide", "column"])
def test_an_encoder_and_a_decoder_with_skips_form_a_u(fit):
    figure = traced("unet").draw(fit=fit)
    at = boxes(figure)
    for left, right in (("stem", "up.3"), ("down.0", "up.2"), ("down.1", "up.1")):
        assert at[left].centre[1] == pytest.approx(at[right].centre[1])
        assert at[left].right < at[right].x
    assert at["stem"].y < at["down.1"].y < at["down.3"].y


def test_two_towers_stand_side_by_side():
    figure = traced("t5").draw(fit="slide")
    encoder, decoder = (x.box for x in figure.clusters if x.key in ("encoder", "decoder"))
    assert encoder.right < decoder.x and encoder.y == pytest.approx(decoder.y)


def test_experts_are_a_stack_behind_their_router():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(8, 6)
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(6)
            )

        def forward(self, x):
            shares = self.router(x).softmax(-1)
            return (torch.stack([expert(x) for expert in self.experts], -1) * shares).sum(-1)

    figure = explorer.trace(Mixture(), torch.randn(1, 8)).draw(depth=1)
    [stack] = [lines for lines in Picture(figure).lines() if "in parallel" in lines]
    assert stack[0].endswith("×6")
    sparse = Picture(traced("mixtral").draw(focus="model.layers.0.mlp", style="paper", depth=1))
    assert ["Router"] in sparse.lines() and ["Feed-forward", "8 experts"] in sparse.lines()


def test_attention_shows_its_projections_heads_and_mask():
    picture = Picture(traced("llama").draw(focus="model.layers.0.self_attn", depth=1))
    assert {f"{x}: Linear 4096" for x in "QKV"} <= set(picture.texts)
    assert picture.node("Attention") == ["Attention", "32 heads, causal"]
    inputs = [node.label for node in picture.figure.nodes if node.kind == "input"]
    assert inputs == ["hidden_states", "position_embeddings"]


def test_many_branches_fold():
    def fan(x):
        return torch.stack([(x * (i + 2)).sin() for i in range(200)]).sum(0)

    figure = explorer.trace(fan, torch.randn(4)).draw()
    assert len(figure.nodes) < 8 and "×200" in figure.to_svg()


def test_the_paper_style_has_no_name_from_the_code():
    texts = Picture(traced("gpt2").draw(style="paper", fit="column")).texts
    assert {"Position embedding", "Attention", "Feed-forward", "GELU"} <= set(texts)
    assert not [text for text in texts if "GPT2" in text or "." in text]


@pytest.mark.parametrize("fit", ["slide", "column"])
def test_a_diffusion_unet_is_a_u_with_one_rail(fit):
    figure = traced("diffusion").draw(fit=fit)
    picture, at = Picture(figure), boxes(figure)
    for level in range(4):
        assert at[f"down.{level}"].centre[1] == pytest.approx(at[f"up.{3 - level}"].centre[1])
    assert not picture.groups("stub") and picture.crossings() == 0
    assert list(picture.faults()) == [] and picture.missing_edges() == []


@pytest.mark.parametrize("direction", ["down", "up"])
def test_a_u_stays_a_u_in_the_authors_frames(direction):
    groups = {"Contracting path": ["stem", "down.[012]"], "Expanding path": ["up"]}
    figure = traced("unet").draw(groups=groups, direction=direction, labels={"stem -> up": "copy"})
    picture, at = Picture(figure), boxes(figure)
    assert at["stem"].centre[1] == pytest.approx(at["up.3"].centre[1]) and "copy" in picture.texts
    assert list(picture.faults()) == []


def test_the_levels_of_a_pyramid_line_up():
    figure = traced("fpn").draw(fit="slide")
    picture, at = Picture(figure), boxes(figure)
    stages, laterals, outputs = (
        [at[f"backbone.{name}{level + start}"].centre for level in range(4)]
        for name, start in (("body.layer", 1), ("fpn.inner_blocks.", 0), ("fpn.layer_blocks.", 0))
    )
    for row in (stages, laterals, outputs):
        assert [x for x, _ in row] == pytest.approx([x for x, _ in stages])
        assert [y for _, y in row] == pytest.approx([row[0][1]] * 4)
    assert list(picture.faults()) == [] and picture.crossings() == 0


def test_a_detectors_backbone_stays_closed_and_its_transformer_opens():
    figure = traced("detr").draw(fit="slide")
    assert [x.module for x in figure.nodes if "backbone" in x.module] == ["model.backbone"]
    assert {"SinePositionEmbedding", "query_position_embeddings"} <= {x.label for x in figure.nodes}
    assert any(cluster.kind == "repeat" for cluster in figure.clusters)


def test_edges_do_not_cross_where_another_order_avoids_it():
    def crossed(x):
        a, b, c = x.sin(), x.cos(), x.tanh()
        return torch.maximum(a, c), b.exp()

    assert Picture(explorer.trace(crossed, torch.randn(3)).draw()).crossings() == 0
