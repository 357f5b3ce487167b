"""`verify` tells rounding that a model has magnified from a result that is wrong."""

import pytest
import torch

import explorer
from explorer.analysis.numerics.closeness import gap, judged, tolerance_for


def inputs(dtype=torch.float32):
    spread = {torch.float32: 1e-4, torch.bfloat16: 0.05}[dtype]
    return (1 + spread * torch.randn(512)).to(dtype)


def magnifying(x):
    """Near 1, cancellation leaves few bits of the tanh, so its last one shows in the result."""
    return (x.tanh() - 0.76159) * 1024


def verified(kernel, x, function=magnifying):
    return explorer.trace(function, x).compile("cpu", kernels={"aten.tanh": kernel}).verify(x)


def last_bit_off(x):
    """Rounds to the farther neighbour where the exact result is near the middle of the two."""
    exact = x.double().tanh()
    return (exact + torch.finfo(x.dtype).eps / 4 * (exact * 1e9).sin()).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_magnified_rounding_passes_and_is_reported(dtype):
    verification = verified(last_bit_off, inputs(dtype))
    assert not verification.within(*tolerance_for([dtype])).ok
    assert verification.ok and verification.op is None
    ours, eager = verification.outputs[0].precise_errors
    assert 0 < eager <= ours < 3 * eager
    assert f"off by {ours:.3g} and eager PyTorch by {eager:.3g}. So the" in str(verification)


def test_random_numbers_are_the_same_in_float64():
    def noisy(x):
        return magnifying(x + 1e-4 * torch.randn_like(x)) * torch.rand_like(x).round()

    verification = verified(last_bit_off, inputs(), noisy)
    assert verification.ok and max(verification.outputs[0].precise_errors) < 1e-3


def test_two_programs_are_judged_in_the_same_way():
    computation = explorer.trace(magnifying, x := inputs())
    other = computation.compile("cpu", kernels={"aten.tanh": last_bit_off})
    comparison = computation.compile("cpu").compare(other, x)
    assert comparison.ok and comparison.outputs[0].precise_errors


def test_an_error_within_the_tolerance_of_its_op_fails_if_it_is_more_than_eagers():
    verification = verified(lambda x: x.tanh() * (1 + 2e-6), inputs())
    ours, eager = verification.outputs[0].precise_errors
    assert not verification.ok and ours > 10 * eager and "is rounding" not in str(verification)


def test_a_wrong_op_is_not_hidden_by_the_rounding_of_others():
    def mixed(x):
        return magnifying(x) + x.sin() * 1e-3

    kernels = {"aten.tanh": last_bit_off, "aten.sin": lambda x: x.sin() * 1.001}
    verification = explorer.trace(mixed, x := inputs()).compile("cpu", kernels=kernels).verify(x)
    ours, eager = verification.outputs[0].precise_errors
    assert ours < 3 * eager and not verification.ok and verification.op.name == "aten.sin"


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.03), (torch.float16, 1.005)])
def test_a_slightly_wrong_kernel_in_16_bits_fails_though_the_outputs_agree(dtype, factor):
    x = torch.randn(512).to(dtype)
    verification = verified(lambda x: x.tanh() * factor, x, torch.tanh)
    assert verification.outputs[0].ok and not verification.ok
    assert verification.op.name == "aten.tanh" and "Against float64" in str(verification)
    assert verified(lambda x: x.sinh() / x.cosh(), x, torch.tanh).ok


def test_a_changed_model_is_not_taken_for_rounding():
    shift = torch.zeros(())
    program = explorer.trace(lambda x: magnifying(x) + shift, x := inputs()).compile(
        "cpu", kernels={"aten.tanh": last_bit_off}
    )
    shift += 1e-3
    verification = program.verify(x)
    assert not verification.ok and verification.stale and verification.op is None


@pytest.mark.parametrize(
    ("ours", "eager", "precise", "ok"),
    [
        ([1.0, 2.0], [1.01, 2.0], [1.0, 2.0], True),
        ([0.99, -torch.inf], [1.01, -torch.inf], [1.0, -1e39], True),
        ([1.2, 2.0], [1.01, 2.0], [1.0, 2.0], False),
        ([1.0, 2.0], [torch.nan, 2.0], [1.0, 2.0], False),
        ([3.0, 5.0], [-3.0, 0.0], [1.0, 2.0], False),  # eager is no yardstick
        ([1.1, 1.0, 1e9], [1.0, 1.0, 1.001e9], [1.0, 1.0, 1e9], False),  # nor one huge element
    ],
)
def test_what_counts_as_rounding(ours, eager, precise, ok):
    ours, eager, tolerance = torch.tensor(ours), torch.tensor(eager), tolerance_for([torch.float32])
    found, precise = gap("", ours, eager, tolerance), torch.tensor(precise, dtype=torch.float64)
    assert not found.ok and judged(found, (ours, eager), eager, precise, tolerance).ok is ok
