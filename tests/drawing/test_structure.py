import networkx
import pytest
import torch
from drawing.pictures import Picture, traced
from torch import nn

import explorer
from explorer import lazy
from explorer.drawing import draw
from explorer.graph import Graph, Op, Value


def labels(figure):
    return [node.label for node in figure.nodes]


def keys(figure):
    return [cluster.key for cluster in figure.clusters]


def test_labels_say_what_a_layer_is_and_weights_and_shapes_show():
    picture = Picture(traced("resnet18").draw())
    assert picture.node("Conv 7×7, 64, /2") == ["Conv 7×7, 64, /2", "conv1.weight"]
    assert picture.node("Linear 1000") == ["Linear 1000", "fc.weight, bias"]
    assert picture.node("layer3") == ["2 BasicBlocks", "layer3"]  # only the first has a projection
    assert {"MaxPool 3×3, /2", "1×3×224×224", "1×64×112×112", "1×1000"} <= set(picture.texts)
    assert not any("Sequential" in text for text in picture.texts)


def test_repeats_fold_with_one_copy_open_which_stands_for_all():
    computation = traced("gpt2")
    figure = computation.draw()
    [block] = [cluster for cluster in figure.clusters if cluster.kind == "repeat"]
    assert block.label == "GPT2Block ×12"
    assert block.modules == tuple(f"transformer.h.{i}" for i in range(12))
    [attention] = [node for node in figure.nodes if node.label == "Attention"]
    names = [computation.graph.ops[handle].name for handle in attention.handles]
    assert sum("attention" in name for name in names) == 12
    assert sorted(x for node in figure.nodes for x in node.ops) == list(
        range(len(computation.graph.ops))
    )
    assert labels(figure)[-1] == "logits"


def test_blocks_that_differ_do_not_fold():
    class Scale(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, x):
            return (x * self.factor).tanh()

    model = nn.Sequential(Scale(2), Scale(2), Scale(2), Scale(3))
    computation = explorer.trace(model, torch.randn(4))
    assert labels(computation.draw(depth=1)) == ["input", "Scale ×3", "Scale", "output"]
    assert labels(computation.draw(depth=1, fold=False)).count("Scale") == 4


def test_a_loop_folds_and_shows_the_state_that_it_carries():
    picture = Picture(traced("lstm").draw())
    assert "Step ×20" in picture.texts
    assert sum(text.startswith("last ") for text in picture.texts) == 2  # h and c


def test_depth_expand_collapse_and_focus():
    resnet = traced("resnet18")
    assert keys(resnet.draw(depth=1)) == [] and len(resnet.draw(depth=1).nodes) == 12
    assert keys(resnet.draw(depth=2)) == ["layer2", "layer3", "layer4"]
    assert keys(resnet.draw(depth=1, expand="layer3.1")) == ["layer3", "layer3.1"]
    assert keys(resnet.draw(expand="layer4")) == ["layer1.0", "layer4"]
    assert keys(resnet.draw(collapse="layer1.0")) == []
    assert "addmm" in labels(resnet.draw(expand="fc"))
    focused = resnet.draw(focus="layer2.0")
    assert all(node.module.startswith("layer2.0") for node in focused.nodes[1:-1])
    assert Picture(focused).texts.count("1×64×56×56") == 1
    assert "Conv 1×1, 128, /2" in labels(focused)


def test_expanding_one_copy_takes_it_out_of_its_repeat():
    figure = traced("gpt2").draw(depth=1, expand="transformer.h.3")
    assert keys(figure) == ["transformer", "transformer.h.3"]
    assert [x for x in labels(figure) if "Block" in x] == ["GPT2Block ×3", "GPT2Block ×8"]


def test_a_list_of_modules_can_be_named():
    assert "transformer.h.0" in keys(traced("gpt2").draw(depth=1, expand="transformer.h"))
    assert "GPT2Block ×12" in labels(traced("gpt2").draw(collapse="transformer.h"))
    assert "Linear 50257" not in labels(traced("gpt2").draw(focus="transformer.h"))


def test_plumbing_is_hidden_and_its_dependencies_stay():
    def attend(scores, mask):
        bias = (1.0 - mask[:, None].to(torch.float32)) * -1e9
        return (scores.transpose(1, 2).contiguous() + bias).softmax(-1).view(2, -1)

    computation = explorer.trace(attend, torch.randn(2, 3, 3), torch.ones(2, 3, dtype=torch.long))
    figure = computation.draw()
    assert labels(figure) == ["scores", "mask", "Add", "Softmax", "output"]
    assert set(Picture(figure).flow().edges) == {
        ("n0", "n2"),
        ("n1", "n2"),
        ("n2", "n3"),
        ("n3", "n4"),
    }
    assert len(computation.draw(plumbing=True).nodes) == len(computation.graph.ops) + 3


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda n: n * 2 + 1, ["n", "Mul 2", "Add 1", "output"]),
        (lambda n: n.view(1, -1), ["n", "View", "output"]),
        (lambda n: n, ["n", "output"]),
        (lambda n: None, ["n"]),
    ],
)
def test_a_graph_of_little_but_plumbing_still_shows_what_it_does(function, expected):
    assert labels(explorer.trace(function, torch.arange(4)).draw()) == expected


def test_a_long_shared_edge_is_one_rail():
    def gated(x, gate):
        for width in range(9, 1, -1):
            x = (x[:, :width] * gate).sin().cos()
        return x

    figure = explorer.trace(gated, torch.randn(2, 9), torch.randn(2, 1)).draw()
    picture = Picture(figure)
    assert not picture.groups("stub") and list(picture.faults()) == []
    assert picture.flow().out_degree("n1") == 8


def test_a_helper_function_is_a_cluster():
    def swish(x):
        return x / (1 + (-x).exp())

    def model(x):
        return swish(x.sin()).sum()

    assert [x.label for x in explorer.trace(model, torch.randn(3)).draw().clusters] == ["swish()"]


def test_a_training_step_shows_its_three_phases():
    figure = traced("training").draw()
    assert keys(figure) == ["forward", "backward", "optimizer"]
    assert labels(figure).count("∂ Linear") == labels(figure).count("Update") == 3
    assert [node.label for node in figure.nodes if node.kind == "output"] == ["loss"]
    flow = Picture(figure).flow()
    assert all(networkx.has_path(flow, "n1", x.id) for x in figure.nodes if x.label == "Update")


@pytest.mark.parametrize("options", [{}, {"fit": "slide"}, {"depth": 1}])
def test_a_renamed_parameter_shows_wherever_it_is(options):
    def stage():
        return nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(3)))

    computation = explorer.trace(
        nn.Sequential(stage(), nn.Linear(8, 2)).eval(), torch.randn(4, 1, 8)
    )
    names = {
        "input": "入力 x",
        "0.2.linear1.bias": "βίας",
        "1.weight": "1.W",
        "0.0.norm1.bias": "🙂",
    }
    for old, new in names.items():
        computation.set_parameter_name(old, new)
    picture = Picture(computation.draw(**options))
    assert set(names.values()) <= set(picture.texts)
    assert list(picture.faults()) == []


def test_a_name_given_on_the_lazy_device_shows(lazy_cpu):
    model, x = nn.Linear(4, 2).to("lazy"), torch.randn(3, 4).to("lazy")
    lazy.set_parameter_name(x, "input_x")
    lazy.set_parameter_name(model.weight, "W₁")
    result = model(x)
    lazy.mark_step()
    assert {"input_x", "W₁"} <= set(Picture(lazy.get_latest_computation().draw()).texts)
    assert result.shape == (3, 2)


@pytest.mark.parametrize(
    ("updates", "outputs"), [(True, ["output"]), (False, ["output", "gradient"])]
)
def test_a_step_of_the_lazy_device_does_not_list_every_live_tensor(lazy_cpu, updates, outputs):
    model = nn.Linear(4, 2).to("lazy")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loss = model(torch.randn(3, 4).to("lazy")).sum()
    loss.backward()
    if updates:
        optimizer.step()
    lazy.mark_step()
    figure = lazy.get_latest_computation().draw()
    assert [node.label for node in figure.nodes if node.kind == "output"] == outputs


def test_a_mean_over_an_image_is_called_pooling():
    def drawn(*axes):
        return labels(explorer.trace(lambda x: x.mean(axes), torch.ones(1, 2, 3, 3)).draw())[1]

    assert (drawn(-1, -2), drawn(2, 3), drawn(1, 2)) == ("Global AvgPool", "Global AvgPool", "Mean")


def test_a_dense_layer_is_open_inside_its_block():
    assert keys(traced("densenet").draw(fit="page"))[-1].endswith("denseblock1.denselayer2")


def test_a_decoders_input_comes_below_the_encoder():
    figure = traced("t5").draw(wrap=False)
    [ids] = [node.box for node in figure.nodes if node.label == "decoder_input_ids"]
    assert figure.clusters[0].key == "encoder" and ids.y > figure.clusters[0].box.bottom


def test_symbolic_sizes_label_edges():
    x = explorer.dynamic(torch.randn(5, 4), 0)
    computation = explorer.trace(nn.Linear(4, 2), x)
    assert f"{computation.parameters[0].shape[0]}×2" in Picture(computation.draw()).texts


def test_a_graph_of_mlir_ops_with_types_as_text():
    x, empty, y = (Value(f"tensor<?x{n}xf32>") for n in (4, 8, 8))
    ops = (
        Op("tensor.empty", (), (empty,)),
        Op("linalg.generic", (x, empty), (y,), {"label": "exp"}),
    )
    picture = Picture(draw(Graph((x,), ops, (y,))))
    assert picture.lines() == [["arg0"], ["linalg.generic", "exp"], ["output"]]
    assert {"?×4", "?×8"} <= set(picture.texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expand": "layer9"}, "closest paths are 'layer4'"),
        ({"focus": "fcc"}, "closest paths are 'fc'"),
        ({"highlight": "fcc"}, "closest paths are 'fc'"),
        ({"collapse": 3}, "a module's path"),
        ({"fit": "poster"}, "'slide', 'column', 'page'"),
        ({"fit": (0, 100)}, "in points"),
        ({"fit": (5, 5)}, "too small"),
        ({"depth": -1}, "whole number"),
        ({"theme": "neon"}, "'light', 'dark', 'print', 'projector'"),
        ({"direction": "left"}, "'down', 'right', 'up'"),
        ({"style": "plain"}, "'code', 'paper'"),
        ({"labels": {"fcc": "Head"}}, "labels= names 'fcc'.*closest paths are 'fc'"),
        ({"labels": {"fc": ""}}, "must be some text"),
        ({"colors": {"layer9.*": "red"}}, "colors= names"),
        ({"colors": {"fc": "rouge"}}, "no colour"),
        ({"hide": "*.dropout"}, "hide= names"),
        ({"groups": {"Stem": ["cnv1", "bn1"]}}, "closest paths are 'conv1'"),
        ({"groups": ["conv1"]}, "a dict"),
        ({"overlay": {"fc": 1, "layr1": 2}}, "closest paths are 'layer1'"),
        ({"colour": "red"}, "no option 'colour'"),
    ],
)
def test_a_bad_option_is_named_with_its_remedy(options, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        traced("resnet18").draw(**options)
