"""What eager runs and a trace cannot record gets an ExplorerError at the user's line."""

import pytest
import torch
from oracle import assert_like_eager
from torch._higher_order_ops import map, scan
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.dlpack import from_dlpack, to_dlpack

import explorer


class Marked(torch.Tensor):
    pass


@torch.library.custom_op("explorer_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    return x * 2, 3


@torch.library.custom_op("explorer_tests::add_twice", mutates_args=("total",))
def add_twice(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x).add_(x)


CASES = {
    "op scan": lambda x: scan(lambda total, row: (total + row, total * row), torch.zeros(2), x),
    "op map": lambda x: map(torch.sin, x),
    "sparse_coo": lambda x: x.to_sparse(),
    "raw storage": lambda x: torch.empty(0).set_(x.untyped_storage()),
    "reaches into": lambda x: x.untyped_storage().fill_(0),
    "tensor's memory": lambda x: from_dlpack(to_dlpack(x)) + 1,
    "apply_": lambda x: x.apply_(abs),
    "map_": lambda x: x.map_(x, max),
    "subclass": lambda x: x.as_subclass(Marked),
    "linearize": lambda x: torch.func.linearize(torch.sin, x),
    "a Python int": lambda x: counted(x),
    "shares memory": lambda x: add_twice(x, x),
}


@pytest.mark.parametrize("words", CASES)
def test_the_error_has_the_cause_and_the_line(words):
    CASES[words](torch.ones(2, 2))
    with pytest.raises(explorer.ExplorerError, match=words) as caught:
        explorer.trace(CASES[words], torch.ones(2, 2))
    assert f'test_unrecordable.py", line {CASES[words].__code__.co_firstlineno}' in str(
        caught.value
    )


def test_flex_attention_and_primitives_are_recorded_as_their_definitions():
    def attend(q):
        y = flex_attention(q, q, q, lambda score, b, h, i, j: score - (i - j).abs())
        return torch.ops.prims.convert_element_type(y, torch.float64)

    assert_like_eager(attend, torch.randn(1, 2, 4, 16), atol=1e-5, rtol=1e-5)


def test_a_kernels_tensor_of_another_device_is_not_read_as_the_hosts():
    computation = explorer.trace(lambda x: x.sin() + 1, torch.ones(2))
    program = computation.compile("cpu", kernels={"aten.sin": lambda x: x.to("meta")})
    with pytest.raises(explorer.DeviceError, match="on the device meta"):
        program(torch.ones(2))
