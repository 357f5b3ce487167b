"""The `iree-run-module` command that runs a saved program with IREE alone.

A segment takes its weights as arguments, which that tool cannot read from safetensors. So a
second, tiny module loads them as IREE parameters and calls the segment. A third does what the
program does at load, so that the folder holds its weights only once.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from explorer.api.recorded import Recorded
from explorer.api.saved.folder import SCRIPT, WEIGHTS
from explorer.compiler.compilation import compile_mlir
from explorer.errors import CompileError
from explorer.execution.plan import HostSegment, Plan
from explorer.execution.run import Executable
from explorer.graph import Graph, Kind, TensorType, Value
from explorer.graph.text import printable
from explorer.lowering import printer, syntax
from explorer.lowering.expansion import CannotLower, Check
from explorer.lowering.lower import Lowering
from explorer.lowering.passes import pipeline
from explorer.lowering.printer import ENTRY_POINT

# IREE's tools do not look for the Vulkan loader in the environment that they came from.
_FIND_VULKAN = '--vulkan_libvulkan_search_path="${tool%/*}/../lib"'
# IREE cuts a module's path at an @ and trims its spaces, so it is given only the files' names.
_ENTER_THE_FOLDER = """\
tool=$(command -v iree-run-module) || {
  echo "iree-run-module is not on PATH. To get it: pip install iree-base-runtime" >&2
  exit 127
}
set -- "$tool" "$@"
for file do
  shift
  case $file in "" | /*) set -- "$@" "$file" ;; *) set -- "$@" "$PWD/$file" ;; esac
done
tool=$1 caller=$PWD script=$(readlink -f -- "$0")
shift
cd "${script%/*}/" || exit"""


def files(computation: Recorded, code: Executable, keys: Mapping[Value, str]) -> dict[str, bytes]:
    """Returns `run.sh` and its modules, or nothing unless one segment does all the work.

    `keys` names each saved weight.
    """
    plan, graph = code.plan, computation.graph
    on_host = [op for x in plan.each_call if isinstance(x, HostSegment) for op in x.ops]
    only_checks = all(op.kind is Kind.ASSERTION for op in on_host)
    if len(plan.compiled) != 1 or not code.device.runs_vmfb or not only_checks:
        return {}
    segment = plan.compiled[0].graph
    outputs = [(plan.values[x], meaning) for x, meaning in _outputs(computation)]
    notes = [f"The sizes must satisfy {condition.holds}." for condition in plan.conditions]
    for op in on_host:
        if isinstance(op.target, Check):
            outputs.append((op.operands[0], f"if true, {op.target.message} ({op.source})"))
        else:
            notes.append(f"Not checked here: {op.name} at {op.source}.")
    outputs = [(x, meaning) for x, meaning in outputs if x in segment.outputs or x in graph.inputs]
    arguments = [value for value in graph.inputs if value not in keys]
    used = [*arguments, *segment.inputs, *(value for value, _ in outputs)]
    if any(value.type.dtype not in plan.target.dtypes for value in used):
        return {}
    callees = {"load": plan.at_load} if plan.at_load.ops else {}
    callees["module"] = segment
    try:
        load = {"load.vmfb": _load_module(plan)} if plan.at_load.ops else {}
        mlir = _main(callees, arguments, keys, [value for value, _ in outputs])
        main = compile_mlir(mlir, plan.target, optimize=False)
    except (CompileError, CannotLower) as error:
        warnings.warn(f"The program is saved without its run.sh: {error}", stacklevel=5)
        return {}
    return {
        "main.mlir": mlir.encode(),
        "main.vmfb": main.code,
        **load,
        SCRIPT: _script(computation, code, arguments, outputs, notes).encode(),
    }


def _load_module(plan: Plan) -> bytes:
    ops = tuple(replace(op, tier=None) for op in plan.at_load.ops)
    lowering = Lowering(replace(plan.target, registers=None), {})
    graph = lowering.lower_some(replace(plan.at_load, ops=ops), lambda op: True)
    graph, _ = pipeline.run(pipeline.passes_for(plan.target, optimize=False), graph, plan.target)
    mlir = f"module @load {{\n{printer.for_compiler(graph)}}}"
    return compile_mlir(mlir, plan.target, optimize=False).code


def _outputs(computation: Recorded) -> list[tuple[Value, str]]:
    recording, graph = computation.recording, computation.graph
    returned = [(recording.returned[i], path) for i, path in recording.paths("result").items()]
    written = [
        (graph.outputs[output], f"the new value of {graph.names[graph.inputs[target]]}")
        for output, target in recording.writes.items()
    ]
    return [(x, meaning) for x, meaning in returned + written if type(x) is Value]


def _main(
    callees: Mapping[str, Graph], arguments: Sequence[Value], keys: Mapping[Value, str],
    outputs: Sequence[Value],
) -> str:  # fmt: skip
    passed = (x for graph in callees.values() for x in (*graph.inputs, *graph.outputs))
    values = dict.fromkeys((*arguments, *passed, *outputs))
    ids = {value: f"%v{index}" for index, value in enumerate(values)}

    def listed(some: Sequence[Value]) -> str:
        return ", ".join(ids[value] for value in some)

    def types(some: Sequence[Value]) -> str:
        return ", ".join(syntax.builtin_type(value.type) for value in some)

    weights = [
        (ids[x][1:], syntax.quoted(_as_in_header(keys[x])), syntax.builtin_type(x.type))
        for x in values
        if x in keys
    ]
    declarations, calls = [], []
    for module, graph in callees.items():
        name, type = (
            f"@{module}.{ENTRY_POINT}",
            f"({types(graph.inputs)}) -> ({types(graph.outputs)})",
        )
        results = f"{listed(graph.outputs)} = " if graph.outputs else ""
        declarations.append(f"  util.func private {name}{type}")
        calls.append(f"    {results}util.call {name}({listed(graph.inputs)}) : {type}")
    parameters = ", ".join(
        f"{ids[value]}: {syntax.builtin_type(value.type)}" for value in arguments
    )
    lines = [
        "module @main {",
        *(
            f'  util.global private @{id} = #flow.parameter.named<"model"::{key}> : {type}'
            for id, key, type in weights
        ),
        *declarations,
        f"  util.func public @main({parameters}) -> ({types(outputs)}) {{",
        *(f"    %{id} = util.global.load @{id} : {type}" for id, _, type in weights),
        *calls,
        f"    util.return {listed(outputs)} : {types(outputs)}" if outputs else "    util.return",
        "  }",
        "}\n",
    ]
    return "\n".join(lines)


def _as_in_header(key: str) -> str:
    """Escapes a key as the safetensors header does, since IREE does not unescape it."""
    return json.dumps(key, ensure_ascii=False)[1:-1]


def _script(
    computation: Recorded,
    code: Executable,
    arguments: Sequence[Value],
    outputs: Sequence[tuple[Value, str]],
    notes: Sequence[str],
) -> str:
    device, names = code.device, computation.names
    comments = ["Runs the program with IREE alone: sh run.sh [FILE ...]", ""]
    flags = [
        # The workers of local-task would flush subnormal numbers to zero.
        f"--device={'local-sync' if device.shares_memory else device.target.name}",
        *([_FIND_VULKAN] if device.target.gpu else []),
        f"--parameters=model={WEIGHTS}",
        *(["--module=load.vmfb"] if code.plan.at_load.ops else []),
        "--module=segment0.vmfb",
        "--module=main.vmfb",
        "--function=main",
    ]
    for number, value in enumerate(arguments, 1):
        type = value.type.resolved(computation.recording.examples)
        spelled = syntax.builtin_type(type).removeprefix("tensor<").removesuffix(">")
        zeros = spelled if type.shape else f"{spelled}=0"
        prefix = f"{spelled}=" if _suffix(type) == ".bin" else ""
        flags.append(f'--input="${{{number}:+{prefix}@}}${{{number}:-{zeros}}}"')
        comments.append(
            f"File {number} ({_suffix(type)}; zeros if left out): {names[value]}, {value.type}"
        )
    for number, (value, meaning) in enumerate(outputs):
        flags.append(f'--output="@$caller/output{number}{_suffix(value.type)}"')
        sign = " (IREE writes its bits as int8)" if value.type.dtype == torch.uint8 else ""
        comments.append(
            f"Writes output{number}{_suffix(value.type)}: {meaning}, {value.type}{sign}"
        )
    return "\n".join(
        [
            "#!/bin/sh",
            *(f"# {printable(comment)}".rstrip() for comment in (*comments, *notes)),
            _ENTER_THE_FOLDER,
            " \\\n  ".join(['exec "$tool"', *flags]) + "\n",
        ]
    )


def _suffix(type: TensorType) -> str:
    """Returns the suffix of a tensor's file. NumPy has no bfloat16, so that is raw bytes."""
    return ".bin" if type.dtype == torch.bfloat16 else ".npy"
