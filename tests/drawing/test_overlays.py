import itertools

import pytest
import torch
from drawing.pictures import MODELS, SVG, Picture, traced
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import explorer
from explorer.drawing import THEMES, Overlay
from explorer.drawing.overlay.measurements import as_overlay
from explorer.drawing.themes import ink_on, luminance


def mlp(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(16, 32), activation(), nn.Linear(32, 8))


@pytest.fixture(scope="module")
def x():
    return torch.ones(4, 16)


@pytest.fixture(scope="module")
def program(x):
    return explorer.trace(mlp(), x).compile("cpu", optimize=False)


def drawn(subject, **options):
    picture = Picture(subject.draw(**options))
    assert list(picture.faults()) == []
    return picture


def test_fusion_frames_the_ops_of_each_kernel(program):
    picture = drawn(program, overlay="fusion")
    figure = picture.figure
    framed = [
        [x.label for x in figure.nodes if x.ops and set(x.ops) <= set(k.ops)]
        for k in figure.clusters
    ]
    assert framed == [["Linear 32", "ReLU"], ["Linear 8"]]
    assert [x.label for x in figure.clusters] == [f"kernel {x.index}" for x in program.dispatches]
    assert picture.lines("legend") == [["Fusion", "ops fused into one kernel"]]


def test_flops_and_memory_are_spelled_out(program):
    assert drawn(program, overlay="flops").node("Linear 32")[-1] == "4.1 kFLOP"  # 2 × 4 × 16 × 32
    eager = drawn(program.computation, overlay="memory")
    assert eager.node("ReLU")[-1] == "1.02 kB"  # 2 × 4 × 32 × 4


def test_a_programs_memory_is_that_of_its_kernels(program):
    picture = drawn(program, overlay="memory")
    assert picture.node("ReLU") == ["ReLU"]  # fused, so its operand never reaches memory
    assert picture.node("Linear 32")[-1] == "2.94 kB"  # 4 × (4 × 16 + 16 × 32 + 32 + 4 × 32)


@pytest.mark.parametrize("name", ["resnet18", "vit", "unet", "training"])
def test_flops_are_those_that_pytorch_counts(name):
    function, *inputs = MODELS[name]()
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    values = as_overlay("flops", traced(name).graph, None).values
    assert sum(values.values()) == counter.get_total_flops()


def test_a_kernel_is_framed_around_the_product_that_it_computes(x):
    program = explorer.trace(mlp(nn.GELU), x).compile("cpu")
    figure = program.draw(overlay="fusion")
    for frame in figure.clusters:
        kernel = program.dispatches[int(frame.label.removeprefix("kernel "))]
        inside = [node for node in figure.nodes if node.ops and set(node.ops) <= set(frame.ops)]
        assert all(set(node.handles) & set(kernel.handles) for node in inside)
        assert bool(kernel.matmul_flops) == any("Linear" in node.label for node in inside)


def test_overlays_combine(program):
    picture = drawn(program, overlay=["fusion", "flops", {"0": "ours"}])
    assert picture.node("Linear 32")[-2:] == ["4.1 kFLOP", "ours"]
    assert [x.kind for x in picture.figure.clusters] == ["kernel", "kernel"]


def test_time_and_error_come_from_measurements(program, x):
    timed = drawn(program, overlay=program.profile(x), fit="column")
    assert (
        timed.node("Linear 32")[-1].endswith("s") and timed.lines("legend")[0][0] == "Measured time"
    )
    verification = program.verify(x)
    shown = float(drawn(program, overlay=verification).node("Linear 8")[-1])
    assert shown == pytest.approx(verification.by_handle()[4], rel=0.01)


def test_rounding_stays_pale_and_the_op_that_diverges_is_outlined(x):
    wrong = {"aten.tanh": lambda tensor: tensor.tanh() + 1}
    program = explorer.trace(mlp(nn.Tanh), x).compile("cpu", optimize=False, kernels=wrong)
    picture = drawn(program, overlay=program.verify(x))
    _, before, guilty, _, _ = (x.find(SVG + "rect") for x in picture.groups("node"))
    theme = THEMES["light"]
    assert (before.get("fill"), guilty.get("fill")) == (theme.ramp[0], theme.ramp[-1])
    rings = [[x.get("stroke") for x in node.iter(SVG + "path")] for node in picture.groups("node")]
    assert rings == [[], [], [theme.ink], [], []]
    assert picture.lines("legend")[0][-2:] == ["≤ 1e-05", "> 0.01"]


def test_a_scale_starts_at_zero_and_its_legend_has_only_the_colours_in_use(x):
    picture = drawn(explorer.trace(mlp(), x), overlay={"0": 7, "2": 10})
    assert picture.lines("legend") == [["Value", "≤ 8", "≤ 10"]]


def test_an_op_on_the_host_is_marked_with_or_without_the_overlay(x):
    @explorer.python_op
    def clip(tensor):
        return tensor.clamp(0, 1)

    program = explorer.trace(lambda x: clip(x.sin()), x).compile("cpu", optimize=False)
    assert "on the host" in drawn(program).lines()[2]
    tiers = drawn(program, overlay="tier")
    assert [lines[-1] for lines in tiers.lines()[1:3]] == ["compiled", "host"]
    assert tiers.lines("legend") == [["Tier", "compiled", "host"]]


def test_phases_have_a_legend_and_their_own_fills():
    picture = drawn(traced("training"), overlay="phase", fit="slide")
    assert picture.lines("legend") == [["Phase", "forward", "backward", "optimizer"]]
    fills = {x.find(SVG + "rect").get("fill") for x in picture.groups("node")}
    assert set(THEMES["light"].categories[:3]) <= fills


def test_a_diff_is_drawn_on_either_side(x):
    old, new = explorer.trace(mlp(), x), explorer.trace(mlp(nn.Tanh), x)
    difference = explorer.diff(old, new)
    assert drawn(new, overlay=difference).node("Tanh") == ["Tanh", "added"]
    assert "Difference (1 removed: relu)" in drawn(new, overlay=difference).texts
    assert drawn(old, overlay=difference).node("ReLU") == ["ReLU", "removed"]
    with pytest.raises(explorer.ExplorerError, match="one of its two sides"):
        traced("unet").draw(overlay=difference)


def test_own_numbers_add_up_over_what_is_folded():
    values = {f"transformer.h.{i}.ln_1": torch.tensor(float(i)) for i in range(12)}
    values |= {"lm_head": float("nan"), "transformer.ln_f": None}
    picture = drawn(traced("gpt2"), overlay=values)
    assert picture.node("ln_1.weight, bias")[-1] == "66"
    assert picture.node("Linear 50257")[-1] == "NaN"
    assert picture.node("ln_f.weight, bias")[-1] == "unknown"
    peak = drawn(traced("gpt2"), overlay=Overlay("Peak", values, unit="dB", combine=max))
    assert peak.node("ln_1.weight, bias")[-1] == "11 dB"


def test_a_number_for_an_open_module_is_shown_once():
    picture = drawn(traced("resnet18"), overlay={"layer2.0": 7, "fc": 1}, expand="layer2.0")
    assert (
        sum(text.endswith("7") and "×" not in text and "≤" not in text for text in picture.texts)
        == 1
    )


def test_a_copy_with_a_word_of_its_own_is_not_folded_away():
    picture = drawn(traced("gpt2"), overlay={"transformer.h.5": "frozen"}, depth=2)
    assert picture.node("frozen")[:2] == ["GPT2Block", "h.5"]


def test_the_ops_of_a_stage_do_not_each_claim_the_number_of_the_op_that_they_came_from(program):
    picture = drawn(program.stages["linalg"], overlay={1: 7, 2: 3}, expand="0")
    notes = [lines[-1] for lines in picture.lines() if lines[-1].endswith((" 7", "3"))]
    assert notes == ["part of 7", "part of 7", "3"]


def test_the_unknown_cost_of_a_mask_does_not_blur_the_op_that_reads_it():
    def masked(x):
        return x * torch.arange(4).cumsum(0)

    picture = drawn(explorer.trace(masked, torch.ones(4)), overlay={0: None, 1: None, 2: 4})
    assert picture.node("Mul")[-1] == "4"


def test_every_stage_can_be_drawn(program):
    assert "linalg.matmul" in drawn(program.stages["linalg"]).texts
    for name in program.stages:
        figure = program.stages[name].draw(fit="slide")
        assert figure.nodes[0].label == "input" and len(figure.nodes) >= 4, name


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ("time", r"program.profile\(x\)"),
        ("fusion", r"compile\(\)"),
        ("tier", r"compile\(\)"),
        ("heat", "'fusion', 'flops'"),
        ({"fcc": 1}, "closest paths are 'fc'"),
        ({"fc": 1, "conv1": "big"}, "not both"),
        ({"fc": torch.ones(3)}, "one number or a word"),
        ({9999: 1}, "no value for any op"),
    ],
)
def test_an_overlay_that_cannot_be_drawn_says_why(overlay, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        traced("resnet18").draw(overlay=overlay)


def contrast(first, second):
    dark, light = sorted((luminance(first), luminance(second)))
    return (light + 0.05) / (dark + 0.05)


@pytest.mark.parametrize("name", THEMES)
def test_a_theme_is_legible_without_colour(name):
    theme = THEMES[name]
    for fill in (*theme.roles.values(), *theme.frames, theme.paper):
        assert min(contrast(theme.ink, fill), contrast(theme.muted, fill)) >= 4.5
    assert all(contrast(ink_on(fill), fill) >= 4.5 for fill in theme.ramp + theme.categories)
    distances = [contrast(theme.paper, fill) for fill in theme.ramp]
    assert all(later > 1.15 * earlier for earlier, later in itertools.pairwise(distances))


def test_print_has_only_greys():
    picture = drawn(traced("resnet18"), theme="print", overlay="flops", highlight="fc")
    colours = {x.get(key) for x in picture.root.iter() for key in ("fill", "stroke")} - {
        None,
        "none",
    }
    assert len(colours) > 4 and all(x[1:3] == x[3:5] == x[5:] for x in colours)
