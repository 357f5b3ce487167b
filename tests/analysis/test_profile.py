import collections
from xml.etree import ElementTree

import pytest
import torch
import transformers
from PIL import Image
from stage_models import image, line_of, net_program

import explorer
from explorer.analysis.performance import charts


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
    plot = charts.roofline("$roof$", [charts.Point(label, 10**6, 10**4, 1e-4, True)], 1e11, 1e10)
    texts = {x.text.strip() for x in ElementTree.fromstring(plot.svg).iterfind(".//{*}text")}
    assert {label, "$roof$"} <= texts
    assert plot.save(tmp_path / "roof.PDF").read_bytes().startswith(b"%PDF")
    assert Image.open(plot.save(tmp_path / "roof.png", dpi=144)).size == (1080, 630)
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
