import collections
import json
import re
from xml.etree import ElementTree

import pytest
import torch
import transformers
from PIL import Image
from stage_models import image, line_of, net_program
from torch import nn

import explorer
from explorer.analysis.performance import charts, roofs


def test_every_dispatch_is_timed_and_roll_ups_lose_no_time(device):
    program = net_program(device)
    profile = program.profile(image())
    assert [row.dispatch for row in profile.rows] == list(program.dispatches)
    assert all(row.seconds > 0 for row in profile.rows)
    assert min(profile.warm, profile.eager, profile.first_call, profile.transfer) > 0
    whole = pytest.approx(sum(row.seconds for row in profile.rows))
    for rows in (profile.by_module(), profile.by_module(depth=1), profile.by_line()):
        assert sum(row.seconds for row in rows) == whole
    assert sum(profile.by_handle().values()) == whole
    assert {"conv", "first", "twins.0", "twins.1"} <= {row.name for row in profile.by_module()}
    assert "twins" in {row.name for row in profile.by_module(depth=1)}
    assert f"stage_models.py:{line_of('first')}" in {row.name for row in profile.by_line()}
    assert profile.rows[-1].main_op.name == "aten._softmax"  # though the last bias is added there
    assert "eager PyTorch" in profile._repr_html_()


def test_the_roofline_has_a_point_for_each_dispatch_with_arithmetic(tmp_path):
    profile = net_program().profile(image())
    profile.roofline(peak_flops=1e11, bandwidth=2e10).save(tmp_path / "roof.svg")
    hints = ElementTree.parse(tmp_path / "roof.svg").iter("{http://www.w3.org/2000/svg}title")
    assert sum(": " in hint.text for hint in hints) == sum(bool(row.flops) for row in profile.rows)
    assert "FLOP/s" in profile.roofline().svg


def test_a_dynamic_program_is_timed_at_the_given_size():
    x = explorer.dynamic(torch.randn(4, 8), 0)
    program = explorer.trace(lambda x: x.exp().sum(1).sin(), x).compile("cpu")
    short, long = (program.profile(torch.randn(n, 8)) for n in (9, 18))
    assert [row.seconds > 0 for row in short.rows] == [True] and "<svg" in short.roofline().svg
    assert short.rows[0].bytes == 4 * (9 * 8 + 9) and long.rows[0].flops == 2 * short.rows[0].flops


def test_a_check_of_indices_is_not_passed_off_as_work_on_the_host():
    inputs = torch.randn(5, 3), torch.tensor([4, 0])
    program = explorer.trace(lambda x, rows: x.index_select(0, rows), *inputs).compile("cpu")
    on_host = [row for row in program.profile(*inputs).rows if not row.dispatch]
    assert [(row.name, row.bytes) for row in on_host] == [("check: aten.index_select", 0)]


def test_a_chart_is_saved_in_each_picture_format_and_its_labels_stay_text(tmp_path):
    label = "$a$ <b> 重み"
    kernels = charts.KernelGroup(label, [charts.Point(label, 10**6, 10**4, 1e-4)])
    plot = charts.roofline("$roof$", {"": [kernels]}, {"": (1e11, 1e10)})
    texts = {x.text.strip() for x in ElementTree.fromstring(plot.svg).iterfind(".//{*}text")}
    assert {label, "$roof$"} <= texts
    assert plot.save(tmp_path / "roof.PDF").read_bytes().startswith(b"%PDF")
    assert Image.open(plot.save(tmp_path / "roof.png", dpi=144)).size == (1224, 630)
    with pytest.raises(explorer.ExplorerError, match=r"\.svg, \.pdf, \.png\.$"):
        plot.save(tmp_path / "roof.dot")


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.long_cases("False")
def test_each_kernel_of_a_transformer_is_given_to_its_own_module(optimize):
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 99, "use_cache": False}
    model = transformers.GPT2Model(transformers.GPT2Config(**sizes)).eval()
    ids = torch.zeros(1, 16, dtype=torch.long)
    program = explorer.trace(model, ids).compile("cpu", optimize=optimize)
    profile = program.profile(ids)
    products = collections.Counter()
    for row in (x for x in profile.rows if x.dispatch):
        products[row.source.module] += row.dispatch.matmul_flops or 0
        if any("scaled_dot_product" in op.name for op in row.ops):
            assert len(set(row.dispatch.modules)) == 1, row.dispatch
    for block in ("h.0", "h.1"):
        assert products[f"{block}.mlp.c_fc"] == products[f"{block}.mlp.c_proj"] == 2 * 16 * 64 * 256
        assert products[f"{block}.attn"] == 2 * 2 * 16 * 16 * 64
    assert all(row.source.module == row.name for row in profile.by_module() if "." in row.name)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(256, 512), nn.GELU("tanh"), nn.Linear(512, 256)

    def forward(self, x):
        return self.down(self.act(self.up(x)).pow(3) * 0.5).softmax(-1)


@pytest.fixture(scope="module")
def repeated():
    x = torch.randn(64, 256)
    return explorer.trace(nn.Sequential(Block(), Block(), Block()), x).compile("cpu").profile(x)


def test_repeated_layers_fold_into_one_row_each(repeated):
    folded = repeated.folded()
    assert {row.count for row in folded} == {3}
    assert {"[0-2].up", "[0-2].down"} <= {row.module for row in folded}
    assert all({x.source.module[0] for x in row.repeats} == {"0", "1", "2"} for row in folded)
    assert "[0-2].up" in {row.name for row in repeated.by_module().folded()}
    assert "[0-2].up" in repr(repeated)
    whole = pytest.approx(sum(row.seconds for row in repeated.rows))
    for rows in (folded, repeated.by_op(), repeated.by_class()):
        assert sum(row.seconds for row in rows) == whole
    flops = 3 * 2 * (2 * 64 * 256 * 512)
    assert {x.name: x.flops for x in repeated.by_class()}["Linear"] >= flops
    assert {x.name: x.flops for x in repeated.by_op()}["addmm"] >= flops


def test_the_overhead_has_measured_parts_and_the_rows_are_plain_data(repeated):
    parts = repeated.overheads
    assert min(parts["between kernels"], parts["runtime"], parts["python"]) > 0
    records = json.loads(json.dumps(repeated.records()))
    assert sum(x["seconds"] for x in records) + sum(parts.values()) == pytest.approx(repeated.warm)
    assert {"module": "1.up", "class": "Linear", "op": "addmm"}.items() <= next(
        x for x in records if x["module"] == "1.up" and x["flops"] > 1e7
    ).items()


def test_the_timeline_has_each_kernel_inside_its_module(repeated, tmp_path):
    events = json.loads(repeated.save_timeline(tmp_path / "call.json").read_text())["traceEvents"]
    slices = [x for x in events if x["ph"] == "X"]
    kernels = [x for x in slices if "args" in x]
    assert len(kernels) == len(repeated.rows)
    blocks = {x["name"][0]: x for x in slices if x["name"].endswith("(Block)")}
    for kernel in kernels:
        block = blocks[kernel["args"]["module"][0]]
        assert block["ts"] <= kernel["ts"] < block["ts"] + block["dur"]


def legend(plot):
    return [x.text.strip() for x in ElementTree.fromstring(plot.svg).iterfind(".//{*}text")]


def test_programs_share_one_roof_that_is_measured_once(repeated, monkeypatch):
    other = net_program().profile(image())
    first = repeated.roofs()
    monkeypatch.setattr(roofs, "_measured", {})
    monkeypatch.setattr(roofs, "measure", None)
    assert other.roofs() == first and min(first) > 1e8
    plots = repeated.roofline(), other.roofline(), explorer.roofline(mlp=repeated, net=other)
    assert len({x for plot in plots for x in legend(plot) if "B/s" in x}) == 1
    assert {x.partition(",")[0] for x in legend(plots[2])} >= {"mlp", "net"}
    labels = [x for x in legend(plots[0]) if re.match(r"#\d", x)]
    assert sum("softmax" in x for x in labels) >= 1 and len(set(labels)) == len(labels)
    with pytest.raises(explorer.ExplorerError, match="bandwidth= is a positive number"):
        other.roofline(1e11, 0)


@pytest.mark.long
def test_a_gpus_roofs_are_measured_on_the_gpu():
    assert min(roofs.measure(net_program("vulkan").device)) > 1e6


@pytest.mark.long
def test_inductor_is_timed_on_request_and_changes_no_state():
    model, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    profile = explorer.trace(model, x).compile("cpu").profile(x)
    assert profile.inductor is None and "Inductor" not in repr(profile)
    timed = profile.with_inductor()
    assert timed.inductor > 0 and "with Inductor" in repr(timed)
    assert model.num_batches_tracked == 0


def test_the_rows_inside_a_loop_claim_no_time_in_eager():
    def model(x):
        carried = torch.tensor(0), x.cos()
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x @ x / 8), carried)[1]

    profile = explorer.trace(model, x := torch.randn(8, 8)).compile("cpu").profile(x)
    eager = {row.main_op.name: row.eager for row in profile.rows if row.main_op}
    assert eager["aten.mm"] is None and eager["aten.cos"] > 0
    assert "?" in str(profile)
