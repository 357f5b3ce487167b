"""A kernel runs directly, in an op's place, lazily, under Dynamo, and from a folder."""

import subprocess
import sys

import pytest
import torch
from language.examples import both_ways, gather, matmul, product_and_difference, squashed_sum

import explorer
from explorer import language as kl
from explorer import lazy


def loss(kernel, x, y):
    product, difference = kernel(x.sin(), y, scale=3.0)
    return (product * difference).sum()


def gradients(function, x, y):
    x, y = (each.detach().requires_grad_() for each in (x, y))
    (value := function(x, y)).backward()
    return [each.cpu() for each in (value.detach(), x.grad, y.grad)]


def test_a_direct_call_runs_on_its_device_and_has_gradients(device, monkeypatch):
    kernel, x, y = product_and_difference.on(device), torch.randn(5), torch.randn(10)[::2]
    compile, devices = explorer.Computation.compile, []
    monkeypatch.setattr(
        explorer.Computation, "compile", lambda self, on: devices.append(on) or compile(self, on)
    )
    for first, second in ((x, y), (y, x), (x, x)):
        torch.testing.assert_close(
            gradients(lambda *both: loss(kernel, *both), first, second),
            gradients(lambda *both: loss(both_ways, *both), first, second),
        )
    assert devices == [device]


def test_a_call_is_compiled_again_only_if_what_it_read_has_changed(monkeypatch):
    size, factor = 3, 2

    def first(x):
        return x[:size]

    @explorer.kernel(reference=lambda x: first(x) * 2)
    def scale(x, out):
        for i in range(len(out)):
            out[i] = factor * x[i]

    specialize, compiled = explorer.language.kernel.specialize, []
    monkeypatch.setattr(
        "explorer.language.kernel.specialize", lambda *x: compiled.append(x) or specialize(*x)
    )
    x = torch.ones(5)
    assert [scale.simulate(x).result.tolist() for _ in range(2)] == [[2, 2, 2]] * 2
    assert len(compiled) == 1
    size = 2
    assert scale.simulate(x).result.tolist() == [2, 2]
    factor = 3
    assert scale.simulate(x).result.tolist() == [3, 3]


def test_torch_compile_follows_a_variable_that_a_kernel_reads():
    factor = 2

    @explorer.kernel(reference=lambda x: x * factor)
    def scale(x, out):
        out[0] = factor * x[0]

    compiled = torch.compile(lambda x: scale(x) + 1, backend="explorer")
    assert compiled(torch.ones(1)) == 3
    factor = 5
    assert compiled(torch.ones(1)) == 6


def test_the_lazy_device_runs_a_kernel(lazy_cpu):
    x, y = torch.randn(5), torch.randn(5)
    found = gradients(lambda *both: loss(product_and_difference, *both), x.to("lazy"), y.to("lazy"))
    torch.testing.assert_close(found, gradients(lambda *both: loss(both_ways, *both), x, y))
    product_and_difference(x.to("lazy"), y.to("lazy"))[0].cpu()
    assert "kernel.product_and" in lazy.get_latest_computation().debug_string()
    assert not lazy.metrics().fallbacks


@pytest.mark.parametrize("backend", ["explorer", "aot_eager"])
@pytest.mark.long_cases("aot_eager")
def test_torch_compile_keeps_a_kernel_in_one_graph(backend):
    torch.compiler.reset()
    options = {"options": {"strict": True}} if backend == "explorer" else {}
    function = lambda *both: loss(product_and_difference, *both)  # noqa: E731
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True, **options)
    for size in (5, 7):
        x, y = torch.randn(size), torch.randn(size)
        expected = gradients(lambda *both: loss(both_ways, *both), x, y)
        torch.testing.assert_close(gradients(compiled, x, y), expected)
    if backend == "explorer":
        compiled(x.requires_grad_(), y.requires_grad_())
        assert "kernel.product_and" in explorer.dynamo.get_latest_computation().debug_string()


def test_a_kernel_takes_an_ops_place(device):
    a, b = torch.randn(5, 7), torch.randn(7, 9)
    program = explorer.trace(lambda a, b: (a @ b).relu(), a, b).compile(
        device, kernels={"aten.mm": matmul}, strict=True
    )
    assert program.verify(a, b).ok and program.dispatches[0].name.startswith("matmul")
    assert "total +=" in {x.code[:8] for op in program.stages["linalg"].ops for x in op.sources}


def test_a_kernel_is_told_when_the_op_has_other_arguments():
    @explorer.kernel(reference=lambda x: x.softmax(-1), grid=lambda x: len(x))
    def softmax(x, out):
        weights = kl.exp(kl.load(x, (kl.workgroup_id(0), 0), x.shape[1]))
        out[kl.workgroup_id(0)] = weights / weights.sum()

    @explorer.kernel(reference=lambda x, y, alpha: x + alpha * y)
    def add(x, y, out, alpha=1):
        out[...] = kl.load(x, (0, 0), x.shape) + alpha * kl.load(y, (0, 0), y.shape)

    def model(x):
        return x.softmax(1).add(x.softmax(0), alpha=3) + 1

    x = torch.randn(4, 4)
    with pytest.warns(UserWarning) as caught:
        program = explorer.trace(model, x).compile(kernels={"softmax": softmax, "add": add})
    first, second = (str(warning.message) for warning in caught)
    assert "the op has dim=0" in first and "aten.add" in second
    assert program.verify(x).ok
    assert sum(x.name.startswith(("softmax_", "add_")) for x in program.dispatches) == 2


def test_a_kernel_on_weights_is_not_folded_by_its_reference():
    @explorer.kernel(reference=lambda x: x + 1)
    def wrong(x, out):
        out[0] = x[0]

    weight, x = torch.randn(1), torch.randn(1)
    assert not explorer.trace(lambda x: x * wrong(weight), x).compile().verify(x).ok


def test_a_rewrite_fuses_ops_into_a_kernel():
    def pattern(x):
        return (x / (1 + x * x).sqrt()).sum(1)

    x = torch.randn(3, 10)
    computation = explorer.trace(pattern, x)
    for replacement in (squashed_sum, lambda x: -squashed_sum(-x)):
        program = computation.compile(passes=[explorer.Rewrite("fuse", pattern, replacement)])
        assert program.verify(x).ok and any("squashed_sum" in x.name for x in program.dispatches)
        assert "sqrt" in str(program.stages["asm"].excerpt(file="examples.py"))


LOAD = """
import sys, torch, explorer
x, at = torch.load(sys.argv[2])
for device, recompile in (("cpu", False), ("vulkan", True)):
    program = explorer.load(sys.argv[1], device, recompile=recompile)
    torch.testing.assert_close(program(x, at), (x @ x.T).sum(1)[at])
    assert program.verify(x, at).ok
    assert "memref.load" in str(program.stages["linalg"].excerpt(file="examples.py"))
    try:
        program(x, at + 9)
    except IndexError as error:
        print(error)
"""


def test_a_saved_program_keeps_its_kernels_for_any_device(tmp_path):
    x, at = torch.randn(3, 5), torch.tensor([2, 0, -1, 1])
    computation = explorer.trace(
        lambda x, at: gather((x @ x.T).sum(1), at), x, explorer.dynamic(at[:2], 0)
    )
    computation.compile("cpu", kernels={"aten.mm": matmul}).save(tmp_path / "first")
    explorer.load(tmp_path / "first").save(tmp_path / "second")
    assert "tests" not in "".join(x.read_text() for x in (tmp_path / "second").glob("*.json"))
    torch.save((x, at), tmp_path / "inputs")
    command = sys.executable, "-c", LOAD, tmp_path / "second", tmp_path / "inputs"
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.count("out[i] = x[at[i]]") == 2
