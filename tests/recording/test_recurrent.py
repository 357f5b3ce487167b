"""An LSTM or a GRU that is recorded as one op."""

import copy

import pytest
import torch
from layer_programs import library_ops
from torch import nn
from torch.testing import assert_close

import explorer
from explorer.analysis.kernels import cost

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def layer_and_input(kind, **options):
    torch.manual_seed(0)
    return kind(6, 32, 2, batch_first=True, **options).eval(), torch.randn(3, 5, 6)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@torch.no_grad()
def test_it_is_one_op_that_verifies_and_loads_on_vulkan_without_the_kernel(kind, tmp_path):
    layer, x = layer_and_input(kind)
    program = explorer.trace(layer, x).compile("cpu", strict=True)
    assert [op.name for op in library_ops(program)] == ["explorer.recurrence"] * 2
    assert_close(program(x), layer(x), **CLOSE)
    assert program(x)[0].stride() == layer(x)[0].stride() and program.verify(x).ok
    program.save(tmp_path / "saved")
    assert_close(explorer.load(tmp_path / "saved", "vulkan", recompile=True)(x), layer(x), **CLOSE)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@torch.no_grad()
def test_with_no_pass_it_is_unrolled_and_has_the_flops_that_pytorch_counts(kind):
    layer, x = layer_and_input(kind, bidirectional=True)
    computation = explorer.trace(layer, x)
    assert_close(computation.compile("cpu", optimize=False, strict=True)(x), layer(x), **CLOSE)
    weights = sum(each.numel() for each in layer.parameters() if each.dim() == 2)
    assert sum(cost.flops(op) or 0 for op in computation.graph.ops) == 2 * 15 * weights


def test_in_eval_mode_it_still_has_eagers_gradient():
    layer, x = layer_and_input(nn.LSTM)

    def gradients(x):
        y, (_, state) = layer(x := x.detach().requires_grad_())
        return torch.autograd.grad(y.sin().sum() + state.sum(), [x, *layer.parameters()])

    assert_close(explorer.trace(gradients, x).compile("cpu")(x), gradients(x), **CLOSE)


@torch.no_grad()
def test_the_lazy_device_records_as_few_ops_for_a_long_sequence():
    layer, _ = layer_and_input(nn.GRU)
    explorer.lazy.initialize("cpu", strict=True)
    try:
        x = torch.randn(2, 300, 6)
        assert_close(copy.deepcopy(layer).to("lazy")(x.to("lazy"))[0].cpu(), layer(x)[0], **CLOSE)
        assert len(explorer.lazy.get_latest_computation().graph.ops) < 6
    finally:
        explorer.lazy.shutdown()


@torch.no_grad()
def test_what_the_one_op_does_not_cover_is_unrolled():
    projected, x = layer_and_input(nn.LSTM, proj_size=4)
    for layer, given in ((projected, x), (nn.GRU(6, 32).double(), x.double())):
        assert_close(explorer.trace(layer, given).compile("cpu")(given), layer(given), **CLOSE)
    wrong = torch.zeros(1, 5, 33), list(nn.GRU(6, 32).parameters()), True, 1, 0, False, False, False
    with pytest.raises(RuntimeError, match=r"shapes|size|dim"):
        explorer.trace(lambda x: torch.gru(x, *wrong), x.repeat(2, 1, 1))


@pytest.mark.filterwarnings("error::explorer.FallbackWarning")
def test_where_dynamo_is_allowed_to_trace_an_lstm_it_is_compiled_with_its_gradient():
    layer, x = nn.LSTM(3, 4).eval(), torch.randn(2, 2, 3)
    with torch._dynamo.config.patch(allow_rnn=True):
        fast = torch.compile(layer, backend="explorer", options={"strict": True})
        ours, eager = (
            torch.autograd.grad(f(x)[0].sum(), layer.weight_hh_l0) for f in (fast, layer)
        )
    assert_close(ours, eager, **CLOSE)
    assert explorer.dynamo.history()[-1].cut == "backward" and torch.backends.mkldnn.enabled
