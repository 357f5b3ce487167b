import pytest
import torch
from oracle import assert_close
from torch import nn

import explorer


def test_each_value_is_the_models_own_and_its_picture_stays_small():
    model, x = (
        nn.Sequential(nn.Conv2d(3, 20, 3), nn.ReLU(), nn.Flatten()),
        torch.randn(1, 3, 200, 200),
    )
    values = explorer.trace(model, x).compile("cpu").values(x)
    hidden, expected = values.at(module="1"), model[:2](x).detach()
    assert_close((hidden.ours, hidden.eager), (expected, expected))
    assert hidden.range == pytest.approx((0, expected.max().item()), rel=1e-4) and not hidden.nans
    assert torch.equal(values.at(parameter="0.weight").ours, model[0].weight)
    assert all(len(flow.plot().to_svg()) < 200_000 for flow in values)


def test_a_wrong_kernel_shows_as_a_difference():
    x = torch.randn(4, 4)
    program = explorer.trace(torch.tanh, x).compile("cpu", kernels={"aten.tanh": torch.sin})
    assert program.values(x).at(op="tanh").error == pytest.approx((x.sin() - x.tanh()).abs().max())


def test_the_overlay_shows_where_a_nan_is_born():
    x = torch.tensor([-1.0, 0.0, 4.0])
    program = explorer.trace(lambda x: (x * 50).log().neg(), x).compile("cpu")
    values = program.values(x)
    born = values.first_nan
    assert (born.op.name, born.nans, born.infinities) == ("aten.log", 1, 1)
    assert values.by_handle()[0] == 200 and "reaches an output is in log" in repr(values)
    assert "first NaN" in program.draw(overlay=values).to_svg() and born.plot().to_svg()


def test_gradients_are_values_too():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)

    def gradient(x):
        return torch.autograd.grad(model(x).square().sum(), model.weight)[0]

    last = explorer.trace(gradient, x).compile("cpu").values(x)[-1]
    assert last.op.source.phase == "backward"
    assert_close(last.ours, gradient(x))


def masked_then_real(x):
    safe = torch.where(x > 0, x.log(), 0)
    return safe + (x - 1).sqrt()


def sliced_away(x):
    return torch.cat([x.log(), x.acos()])[3:] * 2


def meeting_in_one_op(x):
    y = torch.stack([x[:1].log(), x[2:] / 0])
    return (y - y)[1]


@pytest.mark.parametrize(
    ("function", "blamed"),
    [(masked_then_real, "aten.sqrt"), (sliced_away, "aten.acos"), (meeting_in_one_op, "aten.sub")],
)
def test_the_nan_that_reaches_the_output_is_blamed(function, blamed):
    x = torch.tensor([-1.0, 0.5, 4.0])
    program = explorer.trace(function, x).compile("cpu")
    assert program.values(x).first_nan.op.name.startswith(blamed)
    assert program.verify(x).op.name.startswith(blamed)


def test_a_masked_nan_is_not_blamed_and_one_in_an_input_is():
    x = torch.tensor([-1.0, 2.0])
    program = explorer.trace(lambda x: torch.where(x < 0, 0, x.log()), x).compile("cpu")
    values = program.values(x)
    assert values.first_nan is None and "no output has one" in repr(values)
    assert program.values(torch.tensor([-1.0, torch.nan])).first_nan.name == "x"


def test_a_plot_does_not_pass_nans_off_as_zeros():
    x = -torch.ones(2, 2)
    svg = explorer.trace(torch.log, x).compile("cpu").values(x).at(op="aten.log").plot().svg
    assert "ours, all NaN" in svg and "eager, all NaN" in svg and "No element is finite" in svg
