"""A slice of ONNX's node tests, all of which `make onnx-conformance` runs."""

import random

import pytest
from conformance import onnx_nodes

from explorer.recording.onnx.ops.registry import CONVERTERS

pytestmark = pytest.mark.xdist_group("onnx nodes")

# The compiler once got the first wrong, and refused the second one's sizes.
COMPILED = ("averagepool_3d_dilations_small", "reduce_log_sum_exp_keepdims_example_expanded_ver29")


def outcomes(device, count, *more):
    names = random.Random(0).sample(sorted(onnx_nodes.cases()), count)
    # Eager PyTorch's GELU misses these tests' tolerance, which the compiled one meets.
    names = [x for x in names if device != "eager" or "geglu" not in x]
    return {x: onnx_nodes.check(f"{device} {x}") for x in (*names, *(f"test_{x}" for x in more))}


@pytest.mark.parametrize(("device", "count", "more"), [("eager", 250, ()), ("cpu", 8, COMPILED)])
def test_a_slice_is_right_or_refused_by_name(device, count, more):
    found = outcomes(device, count, *more)
    assert {name: x for name, x in found.items() if x[0] not in onnx_nodes.OUTCOMES[:3]} == {}
    assert sum(outcome == "compiled" for outcome, _ in found.values()) >= len(found) / 2


def test_a_wrong_result_is_noticed(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Neg", lambda x: x + 0)
    assert onnx_nodes.check("eager test_neg")[0] == "wrong"
