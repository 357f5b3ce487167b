"""The kernels of a first course are short, and right in the simulator and on each device."""

import inspect

import pytest
import torch
from language.course_kernels import SHAPES, across_threads

import explorer

CALLS = [(kernel, shapes) for kernel, listed in SHAPES.items() for shapes in listed]


def inputs_of(shapes):
    generator = torch.Generator().manual_seed(0)
    return [3 * torch.randn(shape, generator=generator) for shape in shapes]


def assert_right(found, kernel, inputs):
    expected = kernel.definition.reference(*inputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, msg=lambda x: f"{kernel} {x}")


@pytest.mark.parametrize("kernel", SHAPES, ids=lambda x: x.__name__)
def test_a_kernel_is_under_40_lines_and_right_in_the_simulator(kernel):
    source = inspect.getsource(kernel.definition.function)
    source += inspect.getsource(across_threads) * ("across_threads" in source)
    assert len(source.splitlines()) < 40
    for inputs in map(inputs_of, SHAPES[kernel]):
        assert_right((simulation := kernel.simulate(*inputs)).result, kernel, inputs)
        assert simulation.ok


@pytest.mark.parametrize("target", ["cuda", "hip", "metal"])
def test_the_kernels_lower_for_each_gpu(target):
    inputs = [inputs_of(listed[0]) for listed in SHAPES.values()]
    computation = explorer.trace(
        lambda x: [k(*own) for k, own in zip(SHAPES, x, strict=True)], inputs
    )
    stages = computation.lower(target, strict=True).stages
    code = stages[list(stages)[-1]].to_string()
    assert {"cuda": "bar.sync", "hip": "ds_store", "metal": "threadgroup_barrier"}[target] in code


def test_the_kernels_are_right_on_each_device(device):
    def run_all(inputs):
        return [kernel(*own) for (kernel, _), own in zip(CALLS, inputs, strict=True)]

    inputs = [inputs_of(shapes) for _, shapes in CALLS]
    results = explorer.trace(run_all, inputs).compile(device, strict=True)(inputs)
    for found, (kernel, _), own in zip(results, CALLS, inputs, strict=True):
        assert_right(found, kernel, own)
