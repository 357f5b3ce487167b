"""A seeded slice of the sweep that `make conformance` runs in full."""

import random

import pytest
import torch
from conformance import opinfo, refusals

from explorer.lowering.rules.registry import RULES

DENSE = sorted(name for name in opinfo.ENTRIES if "sparse" not in name)  # the rest are refused


@pytest.mark.parametrize(("device", "seed"), [("cpu", 1), ("vulkan", 2)])
def test_a_slice_of_opinfo_matches_eager(device, seed):
    names = random.Random(seed).sample(DENSE, 8)
    outcomes = {
        (name, dtype): outcome
        for name in names
        for dtype, outcome in opinfo.check(name, device).items()
    }
    assert {name: x for name, x in outcomes.items() if x[0] not in ("compiled", "fallback")} == {}
    assert sum(tier == "compiled" for tier, _ in outcomes.values()) > len(outcomes) / 2


def test_a_slice_of_opinfo_is_refused_as_eager_refuses_it(lazy_cpu):
    names = ["addmm", "cat", "as_strided", "multinomial", *random.Random(3).sample(DENSE, 6)]
    found = [refusals.check(name) for name in names]
    assert [line for _, lines in found for line in lines if line.startswith(refusals.FAULTS)] == []
    assert sum(counts["refused"] for counts, _ in found) > 300


def test_a_wrong_result_and_a_fallback_are_told_apart(monkeypatch):
    float32 = {"float32": torch.float32}
    assert opinfo.check("special.bessel_j0", "cpu", float32)["float32"][0] == "fallback"
    monkeypatch.setitem(RULES, torch.ops.aten.tan.default, torch.cos)
    assert opinfo.check("tan", "cpu", float32)["float32"][0] == "wrong"
