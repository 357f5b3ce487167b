"""The simulator names each mistake with its line and its threads, and nothing else."""

import inspect
import math
import xml.etree.ElementTree as ET

import pytest
import torch
from language.course_kernels import matmul, transpose
from random_kernels import check_simulated

import explorer
from explorer import language as kl
from explorer.language.simulator import machine


def copying(grid=1, workgroup=8, checked=True):
    return explorer.kernel(reference=torch.clone, grid=grid, workgroup=workgroup, checked=checked)


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.definition.function)
    return first + next(n for n, line in enumerate(lines) if text in line)


def only_problem(kernel, size=8, **options):
    simulation = kernel.simulate(torch.arange(size) + 1.0, **options)
    assert len(simulation.problems) == 1 and not simulation.ok, simulation
    with pytest.raises(explorer.SimulationError, match=f"line {simulation.problems[0].line}"):
        _ = simulation.result
    assert simulation.problems[0].kind.capitalize() in simulation._repr_html_()
    return simulation.problems[0]


def assert_copies(kernel, size=8):
    x = torch.arange(size) + 1.0
    assert torch.equal(kernel.simulate(x).result, x)


@pytest.mark.parametrize("checked", [True, False])
def test_an_access_out_of_bounds(checked):
    @copying(grid=2, checked=checked)
    def unguarded(x, out):
        i = 8 * kl.workgroup_id(0) + kl.thread_id(0)
        value = x[i]
        out[i] = value

    problem = only_problem(unguarded, 13)
    assert (problem.kind, problem.line) == ("out of bounds", line_of(unguarded, "x[i]"))
    assert problem.threads == ((1, 5), (1, 6), (1, 7))
    assert "13" in problem.message and "threads 5 to 7 of workgroup 1" in problem.message


def test_a_wrong_result_is_not_ok():
    @explorer.kernel(reference=lambda x: (x, x + 1), workgroup=4)
    def forgets(x, same, more):
        same[kl.thread_id(0)] = more[kl.thread_id(0)] = x[kl.thread_id(0)]

    found = forgets.simulate(torch.ones(4))
    assert not found.ok and not found.problems and "differs from its reference" in str(found)
    assert found.differences == ["more has 1 at [0], not 2 as in the reference."]


def test_a_failed_assert():
    @copying()
    def asserting(x, out):
        assert x[kl.thread_id(0)] != 3, "no threes"

    problem = only_problem(asserting)
    assert (problem.kind, problem.threads) == ("invalid value", ((0, 2),))
    assert "no threes" in problem.message


@pytest.mark.parametrize("missing", ["first", "second", None])
def test_a_missing_barrier(missing):
    @copying()
    def reversing(x, out):
        t, cells = kl.thread_id(0), kl.shared(8)
        value = x[t]
        for _ in range(2):
            cells[t] = value
            if missing != "first":
                kl.barrier()
            value = cells[7 - t]
            if missing != "second":
                kl.barrier()
        out[t] = value

    if not missing:
        return assert_copies(reversing)
    problem = only_problem(reversing)
    assert (problem.kind, problem.tensor) == ("missing barrier", "cells")
    assert problem.lines == (line_of(reversing, "cells[t]"), line_of(reversing, "cells[7"))
    assert {x.thread for x in problem.threads} == {problem.element[0], 7 - problem.element[0]}


def test_a_read_that_comes_too_early_is_only_a_missing_barrier():
    @copying()
    def early(x, out):
        t, cells = kl.thread_id(0), kl.shared(1)
        if t > 0:
            out[t] = cells[0]
        else:
            cells[0] = out[0] = x[0]

    assert only_problem(early).kind == "missing barrier"


def test_a_scan_in_place_needs_a_barrier_between_its_read_and_its_write():
    @copying()
    def in_place(x, out):
        t = kl.thread_id(0)
        out[t] = x[t]
        kl.barrier()
        if t > 0:
            out[t] += out[t - 1]

    assert "between the read and the write" in only_problem(in_place).message


@pytest.mark.parametrize(("grid", "workgroup"), [(1, 8), (8, 1), (40, 1024)])
def test_a_sum_into_one_element_is_a_race(grid, workgroup):
    @copying(grid, workgroup)
    def counting(x, out):
        out[0] += 1

    problem = only_problem(counting, 1)
    assert (problem.kind, problem.element) == ("race", (0,))
    assert problem.threads[0] != problem.threads[1]


@pytest.mark.parametrize("batch", [2, 2**14])
@pytest.mark.parametrize("writer", [0, 1, 2])
def test_a_barrier_does_not_order_workgroups(writer, batch, monkeypatch):
    """Each workgroup reads, and the writer's own later read must not hide the others'."""
    monkeypatch.setattr(machine, "_BATCH_THREADS", batch)

    @copying(3, 2)
    def across(x, out):
        seen = out[0]
        kl.barrier()
        if kl.workgroup_id(0) == writer:
            seen += out[0]
        kl.barrier()
        if kl.workgroup_id(0) == writer and kl.thread_id(0) == 0:
            out[0] = seen + x[0]

    problem = only_problem(across, 1)
    assert problem.kind == "race" and len({x.workgroup for x in problem.threads}) == 2


@pytest.mark.parametrize("writer", [0, 3, 7])
def test_a_writer_races_with_the_other_readers(writer):
    @copying()
    def overwriting(x, out):
        seen = out[0]
        if kl.thread_id(0) == writer:
            out[0] = seen + out[0] + x[0]

    assert only_problem(overwriting, 1).kind == "missing barrier"


def test_writes_race_only_if_they_differ():
    @copying(grid=3, workgroup=1)
    def overlapping(x, out, shift=0):
        start = min(3 * kl.workgroup_id(0), 5)
        kl.store(out, start, kl.load(x, start, 3) + shift * start)

    assert_copies(overlapping)
    problem = only_problem(overlapping, shift=1)
    assert (problem.kind, problem.element) == ("race", (5,))


def test_a_divergent_barrier():
    @copying(grid=2)
    def returning(x, out):
        i = 8 * kl.workgroup_id(0) + kl.thread_id(0)
        if i >= x.shape[0]:
            return
        kl.barrier()
        out[i] = x[i]

    problem = only_problem(returning, 13)
    assert (problem.kind, problem.line) == ("divergent barrier", line_of(returning, "barrier"))
    assert "threads 0 to 4 of workgroup 1, but not by threads 5 to 7" in problem.message


@pytest.mark.parametrize("allocate", [kl.shared, kl.local])
@pytest.mark.parametrize("use", ["result", "branch", "index", "loop", "masked"])
def test_uninitialized_memory_is_a_problem_only_if_it_is_used(allocate, use):
    @copying()
    def padded(x, out):
        t, cells, copy = kl.thread_id(0), allocate(8), kl.local(2)
        if t < 6:
            cells[t] = 0.0
        copy[:] = kl.stack([0.0, cells[t]])
        total = 0.0
        for n in range(2):
            total += copy[n]
        if use == "branch":
            total = 1.0 if total > 5 else 0.0
        if use == "loop":
            for _ in range(kl.cast(total, torch.int8)):
                out[t] = 1.0
        extra = x[kl.cast(total, torch.int8)] if use == "index" else total * (use != "loop")
        out[t] = x[t] + (kl.where(t < 6, total, 0.0) if use == "masked" else extra)

    if use == "masked":
        return assert_copies(padded)
    problem = only_problem(padded)
    assert (problem.kind, problem.line) == ("uninitialized", line_of(padded, "kl.stack"))
    assert (problem.element, problem.threads) == ((6,), ((0, 6), (0, 7)))
    assert use in problem.message.replace("written to", "result")


def test_an_unwritten_result_is_a_problem_unless_its_zero_is_right():
    def positives(x, out):
        if x[kl.thread_id(0)] > 0:
            out[kl.thread_id(0)] = x[kl.thread_id(0)]

    problem = only_problem(copying()(positives), 11)
    assert (problem.kind, problem.element) == ("unwritten", (8,)) and "2 more" in problem.message
    x = torch.arange(8.0)
    assert copying()(positives).simulate(x).ok
    assert copying(checked=False)(positives).simulate(x).problems[0].element == (0,)


def test_an_endless_loop_is_reported_with_its_line(monkeypatch):
    monkeypatch.setattr(machine, "MAX_ITERATIONS", 100)

    @copying()
    def endless(x, out, count=1):
        t, total = kl.thread_id(0), 0.0
        for _ in range(count):
            total += x[t]
        while t % 2:
            t += 2
        out[t] = total

    problem = only_problem(endless)
    assert (problem.kind, problem.line) == ("limit", line_of(endless, "while"))
    assert [x.thread for x in problem.threads] == [1, 3, 5, 7]
    for options in ({"count": 10**12}, {"count": 100, "work_limit": 10**6}):
        assert only_problem(endless, **options).line == line_of(endless, "for _")


def test_counts_are_those_of_the_formulas():
    n, tile = 16, 4
    simulation = matmul.simulate(torch.randn(n, n), torch.randn(n, n), TILE=tile)
    staged = 2 * n**3 // tile
    assert vars(simulation.counts) == {
        **{"global_reads": staged, "global_writes": n**2, "global_bytes": 4 * (staged + n**2)},
        **{"shared_reads": 2 * n**3, "shared_writes": staged},
        **{"shared_bytes": 4 * (2 * n**3 + staged), "flops": 2 * n**3},
        "barriers": 2 * (n // tile) ** 3,
    }
    assert simulation.counts_by_line[line_of(matmul, "total +=")].flops == 2 * n**3
    assert simulation.counts_by_tensor["a"].global_reads == staged // 2
    assert "8,192" in repr(simulation)


def test_only_elements_inside_the_edges_count():
    @copying(grid=2, workgroup=3)
    def doubled(x, out):
        at = 4 * (3 * kl.workgroup_id(0) + kl.thread_id(0))
        kl.store(out, at, kl.load(x, at, 4) * 2 - x[0])

    counts = doubled.simulate(torch.ones(13, dtype=torch.float16)).counts
    assert (counts.global_reads, counts.global_writes, counts.global_bytes) == (13 + 6, 13, 64)


def test_a_naive_transpose_is_not_coalesced_and_a_tiled_one_is():
    @explorer.kernel(reference=lambda x: x.T, grid=lambda x: x.shape[0], workgroup=64)
    def naive(x, out):
        value = x[kl.workgroup_id(0), kl.thread_id(0)]
        out[kl.thread_id(0), kl.workgroup_id(0)] = value

    (found,) = naive.simulate(torch.randn(40, 64)).uncoalesced
    assert (found.line, found.tensor, found.is_write) == (line_of(naive, "out["), "out", True)
    assert (found.stride, found.efficiency) == (40, 1 / 8)
    assert transpose.simulate(torch.randn(19, 43)).uncoalesced == []


@pytest.mark.parametrize(("width", "order", "is_poor"), [(4, 0, 0), (1, 21, 0), (32, 0, 1)])
def test_vector_loads_and_permutations_are_coalesced(width, order, is_poor):
    @copying(workgroup=32)
    def chunks(x, out):
        at = width * (kl.thread_id(0) ^ order)
        kl.store(out, at, kl.load(x, at, width))

    assert len(chunks.simulate(torch.randn(32 * width)).uncoalesced) == 2 * is_poor


def test_it_chooses_between_views_and_leaves_its_inputs_alone():
    @explorer.kernel(reference=lambda parts: torch.cat(parts), workgroup=4)
    def join(parts, out):
        t = kl.thread_id(0)
        out[t] = kl.load(kl.where(t < 2, parts[0][t % 2], parts[1][t % 2]), 0, 3)

    parts = [torch.randn(3, 2).T.requires_grad_(), torch.randn(2, 3)]
    simulation = join.simulate(parts)
    assert torch.equal(simulation.result, torch.cat(parts))
    assert simulation.counts_by_tensor["parts[1]"].global_reads == 6


def test_what_cannot_be_simulated_is_refused():
    with pytest.raises(explorer.ExplorerError, match="values of its inputs"):
        transpose.simulate(torch.empty(2, 2, device="meta"))
    with pytest.raises(explorer.SimulationError, match="smaller inputs"):
        transpose.simulate(torch.zeros(1, 1).expand(2**13, 2**13))
    with pytest.raises(explorer.ExplorerError, match="positive number"):
        transpose.simulate(torch.ones(2, 2), work_limit="1e9")
    assert transpose.simulate(torch.ones(0, 3)).result.shape == (3, 0)


def areas_of(figure, noun):
    """The area that each workgroup or thread has in the figure, by fill."""
    found = {}
    for layer in ET.fromstring(figure.to_svg()):
        for shape in layer.iterfind("{*}rect") if f"data-{noun}" in layer.attrib else ():
            key = int(layer.get(f"data-{noun}")), shape.get("fill")
            found[key] = found.get(key, 0) + math.prod(float(shape.get(x)) for x in SIDES)
    return found


SIDES = ("width", "height")


def test_the_figure_shows_who_touched_what(tmp_path):
    simulation = transpose.simulate(torch.randn(11, 13))
    areas = areas_of(simulation.draw(), "workgroup")
    cell = min(areas.values()) / (2 * 3 * 5)
    assert [area / cell / 2 for _, area in sorted(areas.items())] == [64, 40, 24, 15]
    picked = matmul.simulate(torch.randn(8, 16), torch.randn(16, 8)).draw(0, (2, 3), theme="dark")
    areas = areas_of(picked, "thread")
    own = areas[26, explorer.drawing.THEMES["dark"].accent]
    everything = 2 * 128 + 64 + 4 * 64
    assert own / sum(areas.values()) == pytest.approx((2 * (2 + 1 + 8) + 1) / everything)
    assert "thread (2, 3) of workgroup 0" in picked.to_svg()
    starts = {"svg": b"<svg", "png": b"\x89PNG", "pdf": b"%PDF", "pptx": b"PK"}
    for suffix, start in starts.items():
        assert picked.save(tmp_path / f"a.{suffix}").read_bytes().startswith(start)
    for wrong in ({"workgroup": 4}, {"thread": (8, 0)}, {"thread": "0"}, {"theme": "pink"}):
        with pytest.raises(explorer.ExplorerError, match=next(iter(wrong))):
            simulation.draw(**wrong)


def test_a_large_tensor_is_drawn_around_the_workgroup():
    figure = transpose.simulate(torch.randn(200, 300)).draw((30, 20))
    assert "rows 136–199, columns 172–299" in figure.to_svg()
    assert figure.width <= 864 and len(areas_of(figure, "thread")) == 64


@pytest.mark.parametrize("seed", range(2, 14))
def test_a_random_kernel_agrees_with_plain_python(seed):
    check_simulated(seed)
