"""The Threads view's document: a simulation of one of the graph's kernels, drawn."""

from __future__ import annotations

from typing import Any

from explorer.api.simulation import Simulation
from explorer.errors import ExplorerError
from explorer.execution.interpreter import evaluate
from explorer.graph import Op, Value, is_symbolic, map_leaves, resolve
from explorer.language.kernel import Kernel
from explorer.language.simulator.findings import id_of
from explorer.recording import torch_private
from explorer.runtime.buffers import Buffer
from explorer.widgets.frontend.protocol import Document
from explorer.widgets.state.view_state import VERDICT, ViewState


def threads_document(
    state: ViewState, call: int, group: int | None, thread: int | None, theme: str,
    width: int, height: int,
) -> Document:  # fmt: skip
    """A number that is too large, as after a change of the inputs, means the last."""
    ops = state.workload.kernel_calls
    simulation = _simulation(state, ops[call := min(call, len(ops) - 1)])
    launch = simulation.launch
    if group is None and (thread is not None or launch.groups == 1 < launch.threads):
        group = 0
    group = group and min(group, launch.groups - 1)
    thread = thread and min(thread, launch.threads - 1)
    with state.jobs.task(f"Drawing the accesses of {simulation.name}"):
        if not simulation.ok or simulation.uncoalesced:
            height = height * 2 // 3  # their text needs the rest
        figure = simulation.draw(group, thread, theme=theme, width=width, height=height)
    return {
        "calls": [f"{op.target.ir.name} at {op.source.place}" for op in ops],
        **{"call": call, "workgroup": group, "thread": thread},
        **{"workgroups": launch.groups, "threads": launch.threads},
        **{"svg": figure.to_svg(), "width": figure.width, "name": simulation.name},
        "summary": simulation.summary,
        "counts": [(_label(name), n) for name, n in vars(simulation.counts).items()],
        "isOk": simulation.ok,
        "ids": {
            "workgroup": _ids(group, launch.grid),
            "thread": _ids(thread, launch.workgroup),
        },
        "problems": [
            {"text": str(x), "threads": [(str(t), *launch.numbers_of(t)) for t in x.threads[:2]]}
            for x in simulation.problems
        ],
        "notes": [*simulation.differences, *map(str, simulation.uncoalesced)],
        "isMadeUp": bool(state.inputs and state.inputs.is_made_up),
    }


def _label(count: str) -> str:
    return "FLOPs" if count == "flops" else count.replace("_", " ")


def _ids(number: int | None, counts: tuple[int, ...]) -> str:
    """The figure names by ids what the view's boxes pick by number."""
    ids = None if number is None else id_of(number, counts)
    return f"= {ids}" if isinstance(ids, tuple) else ""


def _simulation(state: ViewState, op: Op) -> Simulation:
    cache, key, stamp = state.services.cache, ("simulation", op.handle), state.stamp(VERDICT)
    if (found := cache.get(key, stamp)) is None:
        with state.jobs.between_cells(f"Simulating {op.target.ir.name}"):
            args = _operands(state, op)
        with state.jobs.task(f"Simulating {op.target.ir.name}"):
            found = Kernel(op.target.definition).simulate(*args, **op.target.parameters)
        cache.put(key, stamp, found)
    return found


def _operands(state: ViewState, op: Op) -> tuple[Any, ...]:
    """Runs the ops before a kernel in eager PyTorch, which needs nothing to compile."""
    workload, inputs = state.workload, state.inputs
    if not workload.computation or not inputs or workload.refusal:
        raise ExplorerError(
            workload.refusal or "A simulation needs inputs. Give them to explore()."
        )
    state.services.watch()
    workload.require_unchanged()
    recording, graph = workload.computation.recording, workload.graph
    given, sizes = recording.signature.match(inputs.args, inputs.kwargs)
    with torch_private.plain_eager():
        data = (*given, *recording.state.values())
        on_host = (x.to_host() if isinstance(x, Buffer) else x.detach().clone() for x in data)
        tensors = dict(zip(graph.inputs, on_host, strict=True))
    evaluate(graph.ops[: graph.ops.index(op)], tensors, sizes)
    return map_leaves(
        lambda x: tensors[x] if type(x) is Value else resolve(x, sizes) if is_symbolic(x) else x,
        op.args,
    )
