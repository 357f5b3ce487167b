"""A recorded tensor has eager's strides, and so has a program's result."""

import random
from types import SimpleNamespace

import pytest
import torch
from conformance import layouts, opinfo
from oracle import assert_close, assert_like_eager
from torch.nn import functional as F

import explorer


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def test_a_slice_of_opinfo_is_recorded_with_the_strides_of_eager():
    names = [
        "roll",
        "nonzero",
        "__getitem__",
        "linalg.pinv",
        "nn.functional.pixel_unshuffle",
        "nn.functional.max_pool1d",
    ]
    names += ["nn.functional.one_hot", *random.Random(0).sample([*opinfo.ENTRIES], 12)]
    counts, differences = zip(*map(layouts.check, names), strict=True)
    assert not any(differences) and sum(counts) > 100


@pytest.mark.parametrize("side", [5, 300], ids=["small", "large"])
def test_views_after_a_roll_see_the_layout_of_eager(side):
    def model(x):
        y = x.roll(1, 2)
        return y.as_strided((4, 6), (5, 2), 1), y.permute(0, 2, 3, 1).view(-1, 4)

    assert_like_eager(model, channels_last(2, 4, 3, side))


def test_a_large_call_that_has_no_miniature_gets_the_strides_of_eager():
    x = channels_last(5, 64, 128, 128)
    entry = SimpleNamespace(op=lambda x: F.channel_shuffle(x, 4))
    assert layouts.recorded_strides(entry, (x, (), {})) == layouts.strides_of(entry.op(x))


def test_torch_compile_follows_eagers_layout_where_the_fake_one_differs():
    def model(x):
        y = x.roll(2, 3)
        views = x.roll(1, 3).as_strided((4, 6), (5, 2), 1), y, y.reshape(2, -1)
        return x.roll(1, 2).reshape(2, -1) + 1, *views

    x = channels_last(2, 4, 3, 5)
    assert_close(torch.compile(model, backend="explorer")(x), model(x), check_stride=True)


def test_results_have_the_memory_format_of_eager_at_any_size_and_once_saved(tmp_path):
    def model(x):
        return x.relu(), x.contiguous().mT, x.flatten(2).contiguous() + 1

    program = explorer.trace(model, explorer.dynamic(channels_last(2, 4, 3, 5), 0, 3)).compile()
    program.save(tmp_path)
    x = channels_last(3, 4, 3, 7)
    for each in (program, explorer.load(tmp_path)):
        assert_close(each(x), model(x), check_stride=True)


@pytest.mark.parametrize(
    "model",
    [lambda x: x.as_strided((3, 3), (4, 1)) + 1, lambda x: F.interpolate(x, scale_factor=1.05)],
    ids=["as_strided", "nearest"],
)
def test_a_model_whose_values_depend_on_the_layout_refuses_another(model):
    x = channels_last(1, 4, 13, 5)
    program = assert_like_eager(model, x)
    with pytest.raises(explorer.GuardError, match="is contiguous"):
        program(x.contiguous())


def test_any_other_model_takes_every_layout():
    x = channels_last(1, 4, 13, 5)
    assert_close(explorer.trace(torch.relu, x.contiguous()).compile()(x), x.relu())


def test_a_dynamic_roll_wraps_around_at_every_size(device):
    def model(x):
        return x.roll(3, 0), x.roll((-7, 1), (0, 1)), x.roll(5), x.roll(x.shape[0] // 2, 1)

    program = explorer.trace(model, explorer.dynamic(torch.rand(10, 3), 0)).compile(
        device, strict=True
    )
    for size in (1, 2, 3, 7, 20):
        assert_close(program(x := torch.rand(size, 3)), model(x))
