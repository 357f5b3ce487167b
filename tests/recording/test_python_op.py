import numpy
import pytest
import scipy.special
import torch
from oracle import assert_close, assert_like_eager

import explorer
from explorer import lazy


@explorer.python_op
def bessel(order, x, scale, *, offset):
    return scipy.special.jv(order, x.numpy()).astype("f4") * scale + offset.numpy()


@bessel.backward
def bessel_gradient(gradient, order, x, scale, *, offset):
    return gradient.numpy() * scale * scipy.special.jvp(order, x.numpy()).astype("f4"), gradient


def uses_bessel(x):
    return bessel(2, x * 2, 3.0, offset=x + 1) - 1


def with_gradient(function):
    def both(x):
        y = function(x := x.detach().requires_grad_())
        return y.detach(), torch.autograd.grad(y.square().sum(), x)

    return both


def test_it_is_one_node_that_gets_each_calls_values(device):
    computation = explorer.trace(uses_bessel, torch.zeros(4))
    assert computation.to_string().count('"python.bessel"') == 1
    program, x = computation.compile(device, strict=True), torch.randn(4)
    assert_close(program(x), torch.tensor(scipy.special.jv(2, x.numpy() * 2)).float() * 3 + x)
    assert program.fallbacks == {"python.bessel": 1}


def test_its_backward_runs_in_a_program_and_on_the_lazy_device(lazy_cpu):
    x = torch.randn(4)
    y, (gradient,) = with_gradient(uses_bessel)(x)
    assert_close(
        gradient, 2 * y * (6 * torch.tensor(scipy.special.jvp(2, x.numpy() * 2)).float() + 1)
    )
    assert_like_eager(with_gradient(uses_bessel), x)
    assert_close(with_gradient(uses_bessel)(x.to("lazy"))[1][0].cpu(), gradient)


def test_a_print_runs_once_in_each_execution_and_in_order(capsys, lazy_cpu):
    show = explorer.python_op(lambda label, x: print(label, x.tolist()))
    program = explorer.trace(lambda x: (show("a", x + 1), show("b", x)), torch.ones(1)).compile()
    capsys.readouterr()
    program(torch.zeros(1))
    show("c", torch.ones(1, device="lazy") + 1)
    lazy.mark_step()
    assert capsys.readouterr().out == "a [1.0]\nb [0.0]\nc [2.0]\n"


def test_with_a_promised_result_it_waits_for_the_step(lazy_cpu):
    calls = []

    @explorer.python_op(returns=torch.empty_like)
    def noted(x):
        calls.append(x.tolist())
        return x + 1

    y = noted(torch.ones(1, device="lazy") + 1) * 2
    assert calls == []
    lazy.mark_step()
    assert (y.item(), calls) == (6, [[2.0]])


def test_a_result_of_another_shape_is_refused():
    positive = explorer.python_op(lambda x: numpy.flatnonzero(x.numpy() > 0))
    program = explorer.trace(lambda x: positive(x), torch.ones(3)).compile()
    with pytest.raises(explorer.ExplorerError, match=r"returned i64\[0\], where .* i64\[3\]"):
        program(torch.zeros(3))


def test_its_exception_reaches_the_caller():
    @explorer.python_op
    def picky(x):
        if x.sum() < 0:
            raise FloatingPointError("negative")
        return x

    program = explorer.trace(picky, torch.ones(3)).compile()
    with pytest.raises(FloatingPointError) as caught:
        program(-torch.ones(3))
    assert caught.traceback[-1].name == "picky"


def test_a_write_to_its_argument_is_refused():
    with pytest.raises(explorer.ExplorerError, match="wrote to one of its arguments"):
        explorer.trace(explorer.python_op(lambda x: x.zero_()), torch.ones(3))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return None, 100 * gradient * ctx.saved_tensors[0]


def test_an_autograd_function_reaches_a_weight():
    weight = torch.nn.Parameter(torch.randn(3))
    assert_like_eager(
        lambda x: torch.autograd.grad(Scale.apply(x, weight).sum(), weight), torch.randn(3)
    )


@torch.library.custom_op("explorer_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) ** 3)


cube.register_autograd(
    lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("explorer_tests::clip_", mutates_args=["x"])
def clip_(x: torch.Tensor, limit: float) -> None:
    x.numpy().clip(-limit, limit, out=x.numpy())


@pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")
def test_custom_ops_need_no_fake_kernel_and_may_write(lazy_cpu):
    def model(x):
        y, (gradient,) = with_gradient(cube)(x)
        clip_(y[1:], 0.5)
        return torch.stack([y, gradient])

    x = torch.randn(5) * 2
    assert_like_eager(model, x, strict=False)
    assert_close(model(x.to("lazy")).cpu(), model(x))
