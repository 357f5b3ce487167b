import sys

import pytest
import torch
from stage_models import image, net_program
from torch import nn

import explorer
from explorer import lazy
from explorer.compiler.upstream import client as upstream
from explorer.runtime import devices


def test_a_network_matches_eager():
    program = net_program("mlir-jit", strict=True)
    assert program.verify(image()).ok and program.profile(image()).warm > 0
    assert "mlir-jit" in [device.name for device in explorer.devices()]


def test_upstream_is_never_loaded_here_since_it_can_crash():
    for stage in net_program("mlir-jit").stages.values():
        assert stage.ops and len(stage.passes()) >= (stage.language == "mlir")
    assert "mlir" not in sys.modules


def test_a_transformer_layer_matches_eager():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu").eval(), torch.randn(5, 2, 16)
    program = explorer.trace(layer, x).compile("mlir-jit", strict=True, optimize=False)
    torch.testing.assert_close(program(x), layer(x))


def test_gathers_scatters_and_dynamic_shapes_match_eager_and_leave_inputs_alone():
    def model(x, rows):
        summed = x.index_add(0, rows, x[rows])
        return summed.t().reshape(-1), x.sum() > 0, x / x.shape[0], x, rows.double()

    x, rows = torch.randn(4, 3), torch.tensor([1, 1, 0])
    program = explorer.trace(model, explorer.dynamic(x, 0), rows).compile("mlir-jit", strict=True)
    for x in (torch.randn(4, 3), torch.randn(7, 3)):
        before = x.clone()
        torch.testing.assert_close(program(x, rows), model(x, rows))
        assert torch.equal(x, before)
    with pytest.raises(IndexError):
        program(x, rows + 9)


def test_the_lazy_device_trains_on_it():
    lazy.initialize("mlir-jit")
    try:
        weight = torch.ones(3).to("lazy").requires_grad_()
        (weight * weight).sum().backward()
        assert weight.grad.tolist() == [2, 2, 2] and not lazy.metrics().fallbacks
    finally:
        lazy.shutdown()


def test_without_the_bindings_it_says_how_to_get_them(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlir", None)
    monkeypatch.setattr(upstream, "version", upstream.version.__wrapped__)
    monkeypatch.setattr(devices, "_opened", {})
    with pytest.raises(explorer.ExplorerError, match="conda install"):
        net_program("mlir-jit")
