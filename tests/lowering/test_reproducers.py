"""For each known fault, a program that is right with its workaround and wrong without it.

When one of these fails after an upgrade, the fault is gone: delete it, and its workaround.
"""

import math
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from oracle import OverwrittenInput, assert_close, copies

import explorer
from explorer.compiler.compilation import Rejected, compile_mlir
from explorer.runtime.devices import open_device
from explorer.target import Fault, vulkan
from explorer.target.faults import Culprit

NOT_FINITE = torch.tensor([math.nan, math.inf, 0.0, -2.0])


def whole(high, *shape, dtype=torch.float32):
    return torch.randint(high, shape).to(dtype)


def backwards_fills(x):
    y = x + 1
    y[3], y[2] = 2.0, 2.0
    return y @ x


def slice_of_its_destination(x, y, z):
    t = (x - x.amin(1, keepdim=True)).select_scatter(x.amin(1), 0, 1)
    return torch.stack([t + 1, t * y, t - z]).amax(0)


def equal_beginnings(a, b, w):
    s = (a * b).tanh()
    return [torch.cat([s + 1, end]).view(2, 4) @ w for end in (s * a, s * b)]


def two_carried(x):
    start = torch.tensor(0), x * 2, x * 2
    return torch.while_loop(lambda n, *_: n < 3, lambda n, a, b: (n + 1, a + b, b * a.cos()), start)


# Each gives a function, then its arguments.
REPRODUCERS = {
    Fault.CONSTANT_REDUCTION: lambda: (lambda x: x.long().median(1).values, torch.randn(6, 5) * 99),
    Fault.REPEATED_SUMS: lambda: (
        lambda g, y: (s := g.sum(0), (y + s).sum()),
        *torch.ones(2, 64, 100),
    ),
    Fault.MERGED_FILLS: lambda: (backwards_fills, torch.rand(4, 4)),
    Fault.CROSSED_READS: lambda: (lambda x: (s := x.sum(1))[:, None] - s, torch.rand(4, 6)),
    Fault.STRIDED_SLICE_FUSION: lambda: (
        lambda x: (x.long() + 1)[::2].abs(),
        torch.arange(1, 12).int(),
    ),
    Fault.IN_PLACE_WRITES: lambda: (
        lambda x, i: x.scatter(0, i, 7.0),
        torch.rand(8),
        torch.tensor([2]),
    ),
    Fault.OVERLAPPING_RESULTS: lambda: (slice_of_its_destination, *torch.randn(3, 4, 4)),
    Fault.MERGED_CONCATENATIONS: lambda: (equal_beginnings, *torch.randn(2, 4), torch.randn(4, 4)),
    Fault.SELF_COMPARISON: lambda: (lambda x: (x == x, x != x), NOT_FINITE),
    Fault.INTEGER_NEGATION: lambda: (torch.neg, torch.tensor([2**62 + 1, 3])),
    Fault.F64_FUNCTIONS: lambda: (lambda x: x.tanh() * 1e9, torch.rand(5).double()),
    Fault.RANGE_REDUCTION: lambda: (torch.sin, torch.tensor([12345.678, 1e6])),
    Fault.POWER_SPECIAL_CASES: lambda: (
        lambda a, b: (a**b, (a**b).long()),
        torch.tensor([-2.0, 2, 0, -1]),
        torch.tensor([3.0, 10, 0, math.inf]),
    ),
    Fault.UNREAD_ROWS: lambda: (
        lambda x, w: F.conv2d(x, w, stride=3),
        whole(4, 2, 3, 4, 4),
        whole(4, 5, 3, 2, 2),
    ),
    Fault.LOST_OFFSETS: lambda: (two_carried, torch.randn(4, 5)),
    Fault.BF16_ROUND_TRIP: lambda: (lambda x: (x + 2048) - 2048, torch.randn(8).bfloat16()),
    Fault.DEPTHWISE_RACE: lambda: (
        lambda x, w: F.conv2d(x, w, groups=12),
        whole(4, 1, 12, 9, 9),
        whole(4, 12, 1, 3, 3),
    ),
    Fault.MISSING_BARRIERS: lambda: (lambda x: x.softmax(0), torch.rand(3, 100)),
    Fault.UNALIGNED_VIEWS: lambda: (
        lambda x: F.layer_norm(F.layer_norm(x, (260,))[1:257].view(2, 128), (128,)),
        torch.randn(260),
    ),
    Fault.I64_VECTORS: lambda: (lambda x: x.float() * 2, whole(9, 8, 16, dtype=torch.int64)),
    Fault.NAN_FOLDING: lambda: (lambda x: (x * 0, x - x, x / x), NOT_FINITE),
    Fault.ZERO_DIVISOR: lambda: (lambda x: x / 0, torch.tensor([1.0, -2, 3, 0])),
    Fault.NO_FLOAT_CONTROLS: lambda: (lambda x: (x + 1e9) - 1e9, torch.tensor([1.0, 100])),
    Fault.INEXACT_REMAINDER: lambda: (
        torch.fmod,
        torch.tensor([100.0, 1e6]),
        torch.tensor([0.1, 0.3]),
    ),
    Fault.F16_ROUND_TRIP: lambda: (lambda x: (x + 2048) - 2048, torch.randn(8).half()),
}


def is_right(computation, target, device, function, args):
    """A compile that has to be tried again with less fusion has failed too."""
    try:
        lowered = computation.lower(target, strict=True)
        assert_close(lowered.load(device)(*copies(args)), function(*copies(args)))
    except (AssertionError, OverwrittenInput, explorer.CompileError):
        return False
    return not any(x.name == "unfuse" for each in lowered.plan.compiled for x in each.rewrites)


def without(fault, target):
    return replace(target, faults=target.faults - {fault})


def portable():
    return vulkan.target_for(open_device("vulkan").target.gpu.portable())


@pytest.mark.parametrize("fault", REPRODUCERS, ids=lambda fault: fault.name)
def test_the_workaround_is_still_needed(fault):
    device = open_device("cpu" if fault.culprit is Culprit.IREE else "vulkan")
    target = portable() if fault in (Fault.I64_VECTORS, Fault.NAN_FOLDING) else device.target
    if fault is Fault.OVERLAPPING_RESULTS:  # seen under aggressive fusion, which flags= allows
        target = without(Fault.REPEATED_SUMS, target)
    function, *args = REPRODUCERS[fault]()
    examples = [explorer.dynamic(args[0], 0, 1)] if fault is Fault.LOST_OFFSETS else args
    computation = explorer.trace(function, *examples)
    assert is_right(computation, target, device, function, args)
    is_gone = is_right(computation, without(fault, target), device, function, args)
    assert not is_gone, f"This is no longer so: {fault.symptom}"


def workgroups(lowered):
    return max(lowered.dispatches[0].workgroups)


def threads(lowered):
    sizes = re.search(r'"LocalSize", (\d+), (\d+), (\d+)', lowered.stages["spirv"].to_string())
    return math.prod(map(int, sizes.groups()))


def code_size(lowered):
    return len(lowered.plan.compiled[0].binary.code)


# Lavapipe gets these right by luck, so they show only in the code: in what is measured first.
MEASURED = {
    Fault.WORKGROUP_LIMIT: lambda: (workgroups, torch.neg, torch.ones(64 * 70_000 + 1)),
    Fault.TWIN_THREADS: lambda: (
        threads,
        lambda x, w: F.conv1d(x, w, dilation=2),
        torch.rand(13, 1, 41),
        torch.rand(3, 1, 5),
    ),
    Fault.WIDENED_OPERANDS: lambda: (
        code_size,
        lambda a, b: a.float() @ b.float(),
        *whole(3, 2, 32, 32, dtype=torch.int8),
    ),
}


@pytest.mark.parametrize("fault", MEASURED, ids=lambda fault: fault.name)
def test_the_workaround_still_mends_the_code(fault):
    measure, function, *args = MEASURED[fault]()
    computation, target = explorer.trace(function, *args), portable()
    mended, plain = (measure(computation.lower(x)) for x in (target, without(fault, target)))
    assert plain > 1.5 * mended, f"This is no longer so: {fault.symptom}"


def test_webassembly_still_cannot_link_a_softmax():
    lowered = explorer.trace(lambda x: x.softmax(-1), torch.ones(8, 64)).lower("wasm32")
    target = without(Fault.MISSING_FMAXF, lowered.target)
    assert len(lowered.dispatches) == 1
    with pytest.raises(Rejected, match="fmaxf"):
        compile_mlir(lowered.plan.compiled[0].binary.mlir, target, optimize=True)


def memory_growth(device, is_mended=True):
    """The megabytes that a process gains while it frees many large results at once, twice."""
    script = """
import dataclasses, psutil, sys, torch, explorer
from explorer.runtime.buffers import Buffer
from explorer.runtime.devices import open_device
from explorer.target import Fault
torch.set_num_threads(2)  # one thread needs no queue
device, x, sizes = open_device(sys.argv[1]), Buffer(torch.ones(9 * 2**20)), []
process = psutil.Process(device.session.process.pid if device.target.gpu else None)
dropped = set() if sys.argv[2] == "True" else {Fault.FORGOTTEN_SLABS}
target = dataclasses.replace(device.target, faults=device.target.faults - dropped)
program = explorer.trace(torch.neg, x.to_host()).lower(target).load(device)
(module,) = program.executable.modules.values()
for _ in range(3):
    results = [module.call("graph", [x], [torch.float32]) for _ in range(8)]
    sizes.append(process.memory_info().rss >> 20)
    del results
print(sizes[-1] - sizes[0])
"""
    return int(subprocess.check_output([sys.executable, "-c", script, device, str(is_mended)]))


def test_memory_that_is_freed_on_the_cpu_is_used_again():
    assert memory_growth("cpu") < 60


def test_a_queues_own_pool_still_forgets_what_is_freed(device):
    growth = memory_growth(device, is_mended=False)
    assert growth > 100, f"This is no longer so: {Fault.FORGOTTEN_SLABS.symptom}"


def test_each_fault_has_a_reproducer_here_or_in_the_drivers_self_test():
    apart = Fault.MISSING_FMAXF, Fault.FORGOTTEN_SLABS
    assert {*REPRODUCERS, *MEASURED, *apart, *Culprit.MESA_22.faults} == set(Fault)
