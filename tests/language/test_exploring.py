"""A kernel is linked, counted, timed and swept like any other op."""

import pytest
import torch
from language.examples import gather, line_of, matmul, squashed, squashed_sum

import explorer
from explorer import language as kl
from explorer.widgets.documents import catalog

ROOT, BARRIER = line_of(squashed, "kl.sqrt"), line_of(squashed_sum, "kl.barrier")
HELPER_CALL, STORE = line_of(squashed_sum, "squashed(x["), line_of(squashed_sum, "out[row]")


def model(x):
    return squashed_sum(x.tanh()) * 2


def test_each_line_links_to_its_own_code(device):
    x = torch.randn(3, 10)
    program = explorer.trace(model, x).compile(device, strict=True)
    assert program.verify(x).ok
    for name in ("linalg", *(("llvm", "asm") if device == "cpu" else ("spirv",))):
        stage = program.stages[name]
        root, store = (stage.lines(line=n, file="examples.py") for n in (ROOT, STORE))
        assert "sqrt" in str(stage.excerpt(line=ROOT, file="examples.py")).lower(), name
        assert store and "sqrt" not in str(stage.excerpt(line=STORE, file="examples.py")).lower()
        assert {*root} <= {*stage.lines(line=HELPER_CALL)} <= {*stage.lines(op="squashed_sum")}
        (source,) = stage.sources_at(root[0])
        assert [x.function for x in source.stack[-3:]] == ["model", "squashed_sum", "squashed"]
    if device == "vulkan":
        assert "ControlBarrier" in str(stage.excerpt(line=BARRIER, op="squashed_sum"))
        assert stage.draw().to_svg()


def test_the_widget_links_a_kernels_lines():
    view = explorer.explore(model, torch.randn(3, 10))
    source, asm = (catalog.make(view._state, x) for x in (("source",), ("ir", "asm")))
    link = source["links"][source["numbers"].index(ROOT, source["lines"].index("examples.py"))]
    roots = [asm["links"][n] for n, line in enumerate(asm["lines"]) if "sqrt" in line]
    assert roots and all(x["selects"] == link["handles"] for x in roots)
    view.select(line=ROOT, file="examples.py")
    assert list(view.selection.handles) == link["handles"]
    assert view.selection.sources[0].code.startswith("return value / ")


def test_flops_and_bytes_count_every_iteration(device):
    a, b = torch.randn(6, 5), torch.randn(5, 8)
    program = explorer.trace(matmul, a, b).compile(device)
    (dispatch,) = program.dispatches
    # Each of 3 x 2 workgroups loads 2 + 4 floats in each of 5 iterations, and stores 2 x 4.
    assert (dispatch.flops, dispatch.bytes) == (2 * 6 * 5 * 8, 4 * 6 * (5 * 6 + 8))
    assert program.cost(a, b).flops == dispatch.flops
    if device == "cpu":
        (row,) = (profile := program.profile(a, b)).rows
        assert row.seconds > 0 and "matmul" in explorer.roofline(profile).to_svg()
        assert program.stages["asm"].estimate().cycles > 0


def test_a_profile_does_not_put_a_checked_kernel_on_the_host():
    x, at = torch.randn(4), torch.tensor([2, 0])
    rows = explorer.trace(gather, x, at).compile().profile(x, at).rows
    assert [x.name for x in rows if ":" in x.name] == ["check: kernel.gather"]


def test_counts_follow_dynamic_sizes():
    b = torch.randn(5, 8)
    program = explorer.trace(matmul, explorer.dynamic(torch.randn(6, 5), 0), b).compile()
    a = torch.randn(10, 5)
    torch.testing.assert_close(program(a, b), a @ b)
    assert program.cost(a, b).flops == 2 * 10 * 5 * 8


def test_a_sweep_times_only_the_variants_that_are_right():
    @explorer.kernel(reference=lambda x: x + 1, grid=lambda x, WIDTH: len(x) // WIDTH)
    def increment(x, out, WIDTH=1):
        at = WIDTH * kl.workgroup_id(0)
        kl.store(out, at, kl.load(x, at, WIDTH) + 1)

    x = torch.randn(12)
    sweep = explorer.sweep(increment, {"WIDTH": [4, 5, 13]}, x)
    right, ragged, refused = sweep
    assert right.seconds > 0 and sweep.best.parameters == {"WIDTH": 4}
    assert ragged.seconds is None and "differs" in ragged.verdict
    assert refused.seconds is None and "at least 1" in refused.verdict
    assert torch.equal(sweep.best(x), x + 1)
    with pytest.raises(explorer.KernelError, match=r"no parameter WIDHT\. Did you mean"):
        explorer.sweep(increment, {"WIDHT": [4]}, x)
