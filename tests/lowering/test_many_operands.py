"""A kernel may be given only so many buffers and constants, whatever IREE fuses."""

import pytest
import torch
from oracle import assert_close, assert_like_eager

import explorer


@pytest.mark.parametrize("count", [32, 101])
@pytest.mark.long_cases("cpu-101")
def test_any_number_of_tensors_in_one_expression(count, device):
    def model(xs):
        return sum(xs), torch.stack(xs).amax(0)

    assert_like_eager(model, [torch.randn(3) for _ in range(count)], device=device)


@pytest.mark.long_cases("cpu")
def test_a_sum_of_many_results_of_a_dynamic_size(device):
    def model(x, weights):
        return sum(x @ weight for weight in weights)

    weights = [torch.rand(4, 4) for _ in range(70)]
    program = explorer.trace(model, explorer.dynamic(torch.rand(3, 4), 0), weights)
    x = torch.rand(7, 4)
    assert_close(program.compile(device, strict=True)(x, weights), model(x, weights))


@pytest.mark.long_cases("cpu")
def test_many_single_numbers_side_by_side(device):
    """As in clipping gradients, and in an optimizer's counts of steps."""

    def model(gradients, steps):
        torch._foreach_add_(steps, 1)
        return torch.nn.utils.get_total_norm(gradients)

    gradients, steps = ([torch.rand(shape) for _ in range(40)] for shape in [(4,), ()])
    assert_like_eager(model, gradients, steps, device=device)
