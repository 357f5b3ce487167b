"""Tells IREE a schedule, as the `compilation_info` attribute that its code generators obey."""

from __future__ import annotations

import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from explorer.compiler import listing, process
from explorer.compiler.mlir_tools import IREE, MlirModule
from explorer.compiler.parsing import installed
from explorer.compiler.scheduling.payload import TAG, Payload
from explorer.compiler.toolchain import AppliedStep
from explorer.compiler.upstream.schedules import unreadable
from explorer.errors import ScheduleError
from explorer.lowering.schedules.model import LoopNest, Pick, ScheduleStep
from explorer.lowering.schedules.schedule import Placed, Schedule, Script
from explorer.lowering.schedules.tiling import tilings
from explorer.target import Target
from explorer.target.gpus import Gpu

_ELSEWHERE = "The mlir-jit device takes every step."
_STEPS = {
    "transform.structured.tile_using_for": ("tile", "static_sizes"),
    "transform.structured.tile_using_forall": ("parallelize", "static_tile_sizes"),
    "transform.structured.vectorize": ("vectorize", ""),
}
# What IREE does by itself.
_IMPLIED = ("transform.yield", "transform.structured.decompose")
_ANNOTATION = """\
    %op{n} = transform.structured.match attributes {{{tag}}} in %root : (!op) -> !op
    %own{n} = transform.{form} %op{n} : {type}
    %info{n} = transform.param.constant {info} -> !transform.any_param
    transform.annotate %own{n} "compilation_info" = %info{n} : !op, !transform.any_param
"""


def applied(placed: Placed, module: MlirModule, target: Target) -> list[AppliedStep]:
    schedule, payload = placed.schedule, Payload(module)
    if isinstance(schedule, Script):
        schedule = _read(schedule, target)
    if not (picked := payload.picked(Placed(schedule, placed.groups))):
        return []
    steps, found = schedule.steps, []
    text = payload.tagged({f"{TAG}{number}": [number] for number in picked})
    for count, step in enumerate(steps, 1):
        # IREE has one setting for the last tile and for vectorizing it.
        if step.name == "tile" and [x.name for x in steps[count:]] == ["vectorize"]:
            continue
        infos = {n: _compilation_info(steps[:count], payload.nests[n], target) for n in picked}
        is_pair = step.name == "vectorize" and count > 1 and steps[count - 2].name == "tile"
        name = ".".join(map(str, steps[count - 1 - is_pair : count]))
        found.append(AppliedStep(name, _annotated(text, infos, payload.nests)))
    return found


def require_obeyed(scheduled: str, kernels: str) -> None:
    """Raises if IREE lost a tiling attribute, as it silently does when it rewrites the op."""
    configs = r"lowering_config<[^>]*>"
    if set(re.findall(configs, scheduled)) - set(re.findall(configs, kernels)):
        raise process.Failed(
            f"error: IREE rewrites the op first, and loses its tiles. {_ELSEWHERE}"
        )


def _compilation_info(steps: Sequence[ScheduleStep], nest: LoopNest, target: Target) -> str:
    if not (target.gpu or "asm" in target.code_stages):
        raise steps[0].error(f"IREE takes no schedule for {target.name}. {_ELSEWHERE}")
    for step in steps:
        if step.name not in ("tile", "parallelize", *(() if target.gpu else ["vectorize"])):
            raise step.error(f"IREE cannot be told to {step.name} on {target.name}. {_ELSEWHERE}")
    config, pipeline = _for_gpu(steps, nest, target.gpu) if target.gpu else _for_cpu(steps, nest)
    return (
        f"#iree_codegen.compilation_info<lowering_config = {config}, "
        f"translation_info = #iree_codegen.translation_info<pipeline = {pipeline}>>"
    )


def _for_cpu(steps: Sequence[ScheduleStep], nest: LoopNest) -> tuple[str, str]:
    """Returns a CPU lowering config and pipeline. It tiles for threads, cache and registers."""
    levels = list(zip(steps, tilings(steps, nest), strict=True))
    zeros, is_vectorized = (0,) * len(nest.extents), steps[-1].name == "vectorize"
    vector = levels.pop()[1].tile if is_vectorized else (1,) * len(zeros)
    if is_vectorized and levels and levels[-1][0].name == "tile":
        levels.pop()
    threads = levels.pop(0)[1].steps if levels and levels[0][0].name == "parallelize" else zeros
    convolves = is_vectorized and nest.has_windows
    cache = levels.pop(0)[1].steps if levels and levels[0][0].name == "tile" else zeros
    if levels or (convolves and any(cache)):
        shape = "tile(...).vectorize()" if convolves else "tile(...).tile(...).vectorize()"
        raise (levels[0][0] if levels else steps[-3]).error(
            f"For {nest.name}, IREE takes parallelize(...).{shape}, or less. {_ELSEWHERE}"
        )

    def along(sizes: Sequence[int | None], reductions: bool) -> list[int | None]:
        return [x if (n in nest.reductions) == reductions else 0 for n, x in enumerate(sizes)]

    sizes: dict[str, Sequence[int | None]] = {
        "distribution": list(threads),
        **{"cache_parallel": along(cache, False), "cache_reduction": along(cache, True)},
        **{"vector_common_parallel": along(vector, False), "vector_reduction": along(vector, True)},
    }
    kept = (f"{name} = {x}" for name, x in sizes.items() if any(x) or "cache" not in name)
    is_peeled = is_vectorized and not convolves and any(x.ragged for x in tilings(steps, nest))
    expert = "ConvTileAndDecomposeExpert" if convolves else "DoubleTilingExpert"
    return (
        f"#iree_cpu.lowering_config<{', '.join(kept)}>",
        f"#iree_cpu.pipeline<{expert}>{', {enable_loop_peeling}' * is_peeled}",
    )


def _for_gpu(steps: Sequence[ScheduleStep], nest: LoopNest, gpu: Gpu) -> tuple[str, str]:
    """Returns a GPU lowering config and pipeline. It tiles for workgroups, then for threads."""
    states = list(tilings(steps, nest))
    parallel = [n for n in range(len(nest.extents)) if n not in nest.reductions]
    for number, (step, state) in enumerate(zip(steps, states, strict=True)):
        if number > 1:
            raise step.error("A GPU has two levels: a workgroup's tile, and a thread's.")
        if any(state.steps[n] for n in nest.reductions):
            raise step.error(f"A thread does the whole of a reduction, and {nest}. Give that 0.")
    if len(shared := [n for n in parallel if states[0].steps[n]]) > 3:
        raise steps[0].error("A workgroup has three axes. Give the other loops 0.")
    if any(states[-1].steps[n] and n not in shared for n in parallel):
        raise steps[-1].error("Threads share only the loops that workgroups do.")
    group = [(states[0].tile[n] or 1) * (n in shared) for n in range(max(parallel) + 1)]
    each = [x and ((states[1].tile[n] or x) if states[1:] else 1) for n, x in enumerate(group)]
    threads = [*(-(-group[n] // each[n]) for n in reversed(shared)), 1, 1][:3]
    is_too_long = any(x > most for x, most in zip(threads, gpu.max_workgroup_sizes, strict=True))
    if is_too_long or math.prod(threads) > gpu.max_threads:
        raise steps[-1].error(
            f"It needs {'×'.join(map(str, threads))} threads in a workgroup, and this device has "
            f"{gpu.max_threads}. Give each thread a larger tile, with a second tile()."
        )
    return (
        f"#iree_codegen.lowering_config<tile_sizes = {[group, each]}>",
        f"#iree_gpu.spirv_pipeline<BaseDistribute> workgroup_size = {threads}",
    )


def _annotated(text: str, infos: dict[int, str], nests: Sequence[LoopNest]) -> MlirModule:
    """Attaches each `compilation_info`. Ops other than matmuls are generalized first, since IREE
    would drop the attribute when it generalizes them."""
    kept, generalized = ("merge_handles", "!op"), ("structured.generalize", "(!op) -> !op")
    body = "".join(
        _ANNOTATION.format(n=n, tag=f"{TAG}{n}", info=info, form=form, type=type)
        for n, info in infos.items()
        for form, type in [kept if "matmul" in nests[n].name else generalized]
    )
    with tempfile.TemporaryDirectory(prefix="explorer-") as folder:
        (library := Path(folder, "schedule.mlir")).write_text(
            "!op = !transform.any_op\nmodule attributes {transform.with_named_sequence} {\n"
            "  transform.named_sequence @__transform_main(%root: !op {transform.readonly}) {\n"
            f"{body}    transform.yield\n  }}\n}}"
        )
        load = f'transform-preload-library{{transform-library-paths="{library}"}}'
        parsed = IREE.parse(IREE.run(text, f"{load},transform-interpreter"))
    for op in listing.descendants(parsed.operation):
        for tag in (f"{TAG}{n}" for n in infos if f"{TAG}{n}" in op.attributes):
            del op.attributes[tag]
    return MlirModule(parsed.operation.get_asm(enable_debug_info=True))


def _read(script: Script, target: Target) -> Schedule:
    """Converts a script of one match, then steps that IREE supports, to a `Schedule`."""
    tools = installed()[-1]  # a script is most often for upstream's MLIR
    try:
        parsed = tools.parse(tools.run(script.text))
    except process.Failed as failure:
        raise unreadable(failure) from None
    schedule, handle = None, None
    for op, line in _main_ops(parsed.operation):
        follows = handle is not None and list(op.operands) == [handle]
        if op.name == "transform.structured.match" and schedule is None:
            names = re.findall(r'"(linalg\.\w+)"', str(op))
            if pick := script.pick or (len(names) == 1 and Pick(names[0])):
                schedule, handle = Schedule(**pick.given), op.result
                continue
        elif schedule and follows and op.name in _STEPS and not _has_options(op):
            name, sizes = _STEPS[op.name]
            schedule = getattr(schedule, name)(*_numbers(op, sizes))
            handle = op.results[0] if op.results else None
            continue
        elif op.name in _IMPLIED or (op.name == "transform.include" and "@tidy" in str(op)):
            handle = op.results[0] if follows and op.results else handle
            continue
        raise ScheduleError(
            f"{op.name}, on line {line}, cannot apply. IREE cannot be told that on {target.name}: "
            f"it takes one match of a linalg op, then tiles and vectorize. {_ELSEWHERE}",
            op.name,
            line,
        )
    if not (schedule and schedule.steps):
        raise ScheduleError("The script changes nothing: it has no step after a match.")
    return schedule


def _numbers(op: Any, name: str) -> list[int]:
    """Reads an array attribute from the op's generic form, which every MLIR build can print."""
    text = op.get_asm(print_generic_op_form=True)
    found = name and re.search(rf"\b{name} = array<i64:([^>]*)>", text)
    return list(map(int, found[1].split(","))) if found else []


def _has_options(op: Any) -> bool:
    """Returns whether a tiling op has a loop order or a thread count, which IREE is not told."""
    return bool(_numbers(op, "interchange") or _numbers(op, "static_num_threads"))


def _main_ops(module: Any) -> Iterator[tuple[Any, int]]:
    for sequence in listing.descendants(module):
        is_main = sequence.name == "transform.named_sequence" and (
            "__transform_main" in str(sequence).partition("\n")[0]
        )
        if is_main or sequence.name == "transform.sequence":
            for op in listing.children(sequence):
                yield op, min((x.line for x in listing.marks_of(op.location)), default=0)
            return
