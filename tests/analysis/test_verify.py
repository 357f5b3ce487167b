import copy
import math
import os

import pytest
import torch
from stage_models import Net, elementwise_kernel, image, line_of, net_program
from torch import nn

import explorer
from explorer.analysis.numerics.closeness import gap, tolerance_for

SINE = elementwise_kernel("%y = math.sin %x : f32")  # close to tanh near 0


def test_a_right_program_verifies(device):
    verification = net_program(device).verify(image())
    assert verification.ok and verification.op is None and verification.error < 1e-6
    assert not verification.within(rtol=0).ok or verification.error == 0


@pytest.mark.long_cases("vulkan")
def test_a_wrong_kernel_in_the_middle_is_found(device):
    verification = net_program(device, kernels={"aten.tanh": SINE}).verify(image())
    assert not verification.ok and not verification
    assert verification.op.name == "aten.tanh"
    assert verification.source.line == line_of("twins[0]") and verification.op_error > 1e-4
    assert f"stage_models.py:{line_of('twins[0]')}" in repr(verification)
    errors = verification.by_handle()
    assert errors[verification.op.handle - 1] < 1e-5 < errors[verification.op.handle]


def test_a_kernel_that_makes_a_nan_is_found():
    kernels = {"aten.relu": lambda x: x.sqrt()}
    verification = net_program(kernels=kernels).verify(image())
    assert not verification.ok and verification.source.line == line_of("relu")
    assert verification.op_error == math.inf


def test_a_nan_that_eager_shares_is_traced_to_its_op():
    def model(x):
        shifted = x - 1
        logs = shifted.log()
        return logs * 2

    x = torch.tensor([2.0, 0.5])
    verification = explorer.trace(model, x).compile("cpu").verify(x)
    assert verification.ok and verification.source.line == line_of("log()", model)
    assert "NaN" in repr(verification)


def test_two_devices_are_compared():
    computation, x = explorer.trace(Net().eval(), image()), image()
    cpu = computation.compile("cpu")
    assert cpu.compare(computation.compile("vulkan"), x).ok
    wrong = cpu.compare(computation.compile("vulkan", kernels={"aten.tanh": SINE}), x)
    assert wrong.source.line == line_of("twins[0]") and "Run on vulkan" in repr(wrong)
    with pytest.raises(explorer.ExplorerError, match="takes a program"):
        cpu.compare(x)


def test_other_weights_diverge_at_the_op_that_uses_them():
    model, x = Net().eval(), image()
    before = explorer.trace(model, x).compile("cpu")
    model.last.bias.data[0] += 1
    assert before.compare(explorer.trace(model, x).compile("cpu"), x).source.module == "last"


def test_verify_and_profile_change_no_state():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(4))

        def forward(self, x):
            self.count += 1
            return nn.functional.dropout(x.add_(1)) * 0 + self.count

    x = torch.zeros(4)
    program = explorer.trace(Stateful(), x).compile("cpu")
    random_state = torch.get_rng_state()
    verification = program.verify(x)
    program.profile(x)
    assert verification.ok
    assert {output.name for output in verification.outputs} == {
        "output",
        "write to x",
        "write to count",
    }
    assert torch.equal(random_state, torch.get_rng_state()) and not x.any()
    assert program(x).tolist() == [1] * 4


@pytest.mark.parametrize(
    ("actual", "expected", "ok"),
    [
        ([1.0, 1e-7], [1.0 + 1e-6, -1e-7], True),
        ([2e-5, 4e-5], [3e-5, 4e-5], False),
        ([math.nan, -math.inf], [math.nan, -math.inf], True),
        ([math.nan], [1.0], False),
        ([1.0], [math.inf], False),
        ([-3e38, -3e38, 1.0], [-3e38, -3e38, 2.0], False),
        ([2**60], [2**60 + 1], False),
        ([1.0], [[1.0]], False),
    ],
)
def test_only_rounding_is_forgiven(actual, expected, ok):
    tolerance = tolerance_for([torch.float32])
    assert gap("", torch.tensor(actual), torch.tensor(expected), tolerance).ok is ok


def changed_by_eval(model):
    model.eval()


def changed_by_loading(model):
    model[0].load_state_dict(nn.Linear(4, 4).state_dict())


def changed_by_a_hook(model):
    model.register_forward_hook(lambda module, inputs, output: -output)


def changed_by_a_new_layer(model):
    model[0] = nn.Linear(4, 4)


def changed_by_a_setting(model):
    model[1].eps = 0.5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (changed_by_eval, "self.training"),
        (changed_by_loading, "0.weight"),
        (changed_by_a_hook, "self._forward_hooks"),
        (changed_by_a_new_layer, "0.weight"),
        (changed_by_a_setting, "self.1.eps"),
    ],
)
def test_a_model_that_has_changed_since_its_trace_is_named_and_no_op_is_blamed(change, named):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4) + 3
    program = explorer.trace(model, x).compile("cpu")
    change(model)
    state = copy.deepcopy(model.state_dict())
    verification = program.verify(x)
    assert not verification.ok and verification.op is None and named in verification.stale
    assert "no longer the one that was traced" in str(verification)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_model_that_runs_in_step_with_its_program_has_not_changed():
    model, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    program = explorer.trace(model, x).compile("cpu")
    for _ in range(2):
        program(x), model(x)
        assert program.verify(x).ok and not program.verify(x).stale


def test_a_model_that_writes_is_verified_in_inference_mode():
    with torch.inference_mode():
        model, x = nn.BatchNorm1d(4), torch.randn(8, 4)
        assert explorer.trace(model, x).compile("cpu").verify(x).ok


def test_it_is_the_callable_that_is_run_and_not_the_recording(monkeypatch):
    monkeypatch.setenv("SCALE", "2")
    x = torch.ones(2)
    program = explorer.trace(
        lambda x: (x * int(os.getenv("SCALE")), os.getenv("SCALE")), x
    ).compile()
    assert program.verify(x).ok and program.verify(x=x.numpy()).ok
    monkeypatch.setenv("SCALE", "3")
    verification = program.verify(x)
    assert [gap.ok for gap in verification.outputs] == [False, False] and verification.op is None
    assert "state that a trace cannot see" in str(verification)


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_masks_fill_value_hides_no_error(fill):
    x, mask = torch.randn(16, 16), torch.ones(16, 16).triu() * fill
    computation = explorer.trace(lambda x: x.tanh() + mask, x)
    assert not computation.compile(kernels={"aten.tanh": lambda x: x.tanh() * 1.1}).verify(x)
    assert computation.compile(kernels={"aten.tanh": torch.tanh}).verify(x)


def test_an_f32_kernel_among_bf16_values_has_the_tolerance_of_f32():
    x = torch.randn(16, 16).bfloat16()
    computation = explorer.trace(lambda x: x.float().tanh(), x)
    found = computation.compile(kernels={"aten.tanh": lambda x: x.tanh() * 1.01}).verify(x)
    assert not found and found.op.name == "aten.tanh"
    assert computation.compile(kernels={"aten.tanh": torch.tanh}).verify(x)
