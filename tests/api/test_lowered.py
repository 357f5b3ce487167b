"""Lowering without a device, and what programs share."""

import pytest
import torch
from oracle import assert_close
from torch import nn

import explorer
from explorer import lazy
from explorer.execution import plan_cache
from explorer.runtime import devices


@pytest.fixture
def plans_made(monkeypatch):
    made, make_plan = [], plan_cache.make_plan
    monkeypatch.setattr(plan_cache, "make_plan", lambda *x: made.append(x) or make_plan(*x))
    return made


@pytest.mark.parametrize("target", ["cpu", "vulkan", "vmvx", "mlir-jit"])
def test_lowering_opens_no_device(target, monkeypatch):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), torch.randn(2, 3)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "_opened", {})
        patch.setattr(devices, "_OPENERS", {})
        lowered = explorer.trace(model, x).lower(target)
        assert all(stage.to_string() for stage in lowered.stages.values())
        assert len(lowered.dispatches) > 0 and lowered.draw(overlay="fusion").nodes
    assert_close(lowered.load()(x), model(x))


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(explorer.DeviceError, match=r"cpu, vulkan, vmvx, mlir-jit.*vulkan"):
        explorer.trace(torch.neg, torch.ones(1)).lower("vulcan")


def test_stages_branch():
    stages = explorer.trace(torch.neg, torch.ones(1)).lower().stages
    assert stages["hal"].parent is stages["llvm"].parent is stages["stream"]
    assert stages["aten"].parent is None


def test_programs_share_weights_until_one_changes():
    model = nn.Linear(3, 4)
    one, two = (explorer.trace(model, torch.ones(n, 3)).compile("cpu") for n in (1, 2))
    assert all(a is b for a, b in zip(one.state, two.state, strict=True))
    x, before = torch.ones(1, 3), model(torch.ones(1, 3))
    model.weight.data += 1
    assert_close((one(x), explorer.trace(model, x).compile("cpu")(x)), (before, model(x)))


def test_programs_that_share_a_buffer_update_it_apart():
    count = torch.zeros(1)
    one, two = (explorer.trace(lambda: count.add_(1) * 1).compile("cpu") for _ in "ab")
    assert [program().item() for program in (one, one, two)] == [1, 2, 1]


def test_a_trace_and_the_lazy_device_share_a_plan_and_keep_their_own_lines(lazy_cpu, plans_made):
    x = torch.randn(7, 11)
    program = explorer.trace(lambda x: x.cos().relu(), x).compile("cpu")
    y = x.to("lazy").cos().relu()
    assert_close(y.cpu(), program(x))
    again = explorer.trace(lambda z: z.cos().relu(), x).compile("cpu")
    assert len(plans_made) == 1 and lazy.metrics().executions == 1
    assert "z.cos()" in again.dispatches[0].sources[0].code
    assert "x.cos()" in program.dispatches[0].sources[0].code


def test_a_guard_error_says_in_fields_what_differed():
    def model(batch, scale):
        return batch["x"] * scale if batch["x"].sum() > 0 else batch["x"]

    program = explorer.trace(model, {"x": torch.ones(2)}, 2).compile("cpu")
    with pytest.raises(explorer.GuardError) as caught:
        program({"x": torch.ones(3)}, 2.5)
    found = [(x.kind, x.path, str(x.expected), str(x.actual)) for x in caught.value.mismatches]
    assert found == [("type", "batch['x']", "f32[2]", "f32[3]"), ("constant", "scale", "2", "2.5")]
    with pytest.raises(explorer.GuardError) as caught:
        program({"x": -torch.ones(2)}, 2)
    assert caught.value.mismatches == (("value", "", True, False),)
    assert "sum() > 0" in caught.value.source.code


def test_signatures_have_equal_keys_if_they_admit_the_same_calls():
    def key(*args):
        return explorer.trace(lambda x, n: x * n, *args).recording.signature.key

    x = torch.ones(2)
    assert key(x, 1) == key(torch.zeros(2), 1)
    assert len({key(x, 1), key(x, 1.0), key(x, 2), key(x[:1], 1), key(x.int(), 1)}) == 5
