"""PyTorch's shape functions accept these calls, and eager does not."""

import re

import pytest
import torch
from oracle import assert_close
from torch.nn import functional as F

import explorer
from explorer.errors import GuardError

# Each takes a 4x4 matrix and two indices.
MISFITS = {
    "row out of range": lambda x, i: x.select_scatter(x[0], 0, 7),
    "row too long": lambda x, i: x.select_scatter(x.flatten(), 0, 1),
    "slice too short": lambda x, i: x.slice_scatter(x[:1], 0, 0, 2),
    "slice too long": lambda x, i: x.slice_scatter(x, 0, 1, 3),
    "diagonal": lambda x, i: x.diagonal_scatter(x[0, :2]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2, :1]),
    "index_add in place": lambda x, i: x.clone().index_add_(0, i, x[:2, :1]),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x, "amax"),
    "index_select": lambda x, i: x[0, 0].index_select(0, i[None, :1]),
    "put": lambda x, i: x.put(i, x[0, :1]),
    "bucketize": lambda x, i: torch.bucketize(x, x),
    "linear": lambda x, i: F.linear(x, x[:1], x[0]),
    "addmv": lambda x, i: torch.addmv(x[0], x[:1], x[0]),
    "dilation": lambda x, i: F.conv1d(x[None], x[None], dilation=0),
    "output padding": lambda x, i: F.conv_transpose1d(x[None], x[:, None], output_padding=2),
    "nll_loss": lambda x, i: F.nll_loss(x.view(1, 4, 2, 2), i.view(1, 1, 2)),
    "soft_margin_loss": lambda x, i: F.soft_margin_loss(x[0], x),
    "weights": lambda x, i: F.binary_cross_entropy(x[0], x[1], x),
    "weights of logits": lambda x, i: F.binary_cross_entropy_with_logits(x[0], x[1], x),
    "softmax gradient": lambda x, i: torch._softmax_backward_data(x[0], x, 0, x.dtype),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", MISFITS)
def test_a_misfit_gets_the_error_of_eager(name, lazy_cpu):
    model, inputs = MISFITS[name], (torch.rand(4, 4), torch.tensor([0, 1]))
    with pytest.raises((RuntimeError, IndexError)) as eagers:
        model(*inputs)
    message = re.escape(str(eagers.value))
    with pytest.raises(eagers.type, match=message):
        explorer.trace(model, *inputs)
    with pytest.raises(eagers.type, match=message):
        model(*(x.to("lazy") for x in inputs))


def test_free_sizes_that_stop_fitting_are_refused():
    def model(x, row):
        return x.select_scatter(row, 0, 3)

    free = explorer.dynamic(torch.rand(5, 4), 0, 1), explorer.dynamic(torch.rand(4), 0)
    program = explorer.trace(model, *free).compile("cpu", strict=True)
    inputs = torch.rand(6, 7), torch.rand(7)
    assert_close(program(*inputs), model(*inputs))
    for x, row in [(torch.rand(6, 7), torch.rand(9)), (torch.rand(2, 7), torch.rand(7))]:
        with pytest.raises(GuardError):
            program(x, row)
