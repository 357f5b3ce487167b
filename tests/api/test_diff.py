import pytest
import torch
from stage_models import Net, image, net_program
from torch import nn

import explorer


def test_ops_added_removed_and_changed():
    x = torch.randn(2, 4)
    a = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.LeakyReLU(0.1))
    b = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.LeakyReLU(0.2))
    difference = explorer.diff(explorer.trace(a, x), explorer.trace(b, x))
    assert [op.name for op in difference.added] == ["aten.tanh"]
    assert [op.name for op in difference.removed] == ["aten.relu"]
    assert [change.description for change in difference.changed] == ["negative_slope 0.1 → 0.2"]
    assert difference.dispatches == (None, None)


def test_a_wider_layer_changes_ops_and_adds_none():
    difference = explorer.diff(*(explorer.trace(Net(n).eval(), image()) for n in (16, 32)))
    assert not difference.added and not difference.removed
    assert difference.changed[0].after.source.module == "first"


def test_swapped_operands_are_a_change():
    x, y = torch.randn(2), torch.randn(2)
    a, b = (explorer.trace(f, x, y) for f in (lambda x, y: x - y, lambda x, y: y - x))
    assert [change.description for change in explorer.diff(a, b).changed] == ["other operands"]


def test_two_flag_sets_differ_in_dispatches_and_are_timed():
    plain, tuned = net_program(optimize=False), net_program()
    difference = explorer.diff(plain, tuned)
    assert not (difference.added or difference.removed or difference.changed)
    assert difference.dispatches == (len(plain.dispatches), len(tuned.dispatches))
    assert "Flag added: --iree-opt-level=O3" in repr(difference)
    assert difference.seconds == (None, None)
    assert min(explorer.diff(plain, tuned, image()).seconds) > 0


def test_a_model_is_refused():
    with pytest.raises(explorer.ExplorerError, match=r"explorer\.trace first"):
        explorer.diff(Net(), Net())
