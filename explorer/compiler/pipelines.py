"""Runs a user's passes, always in a child process."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from explorer.compiler import listing, process
from explorer.compiler.mlir_tools import MlirModule
from explorer.compiler.parsing import convert_syntax, first_error, installed
from explorer.compiler.upstream import client
from explorer.errors import CompileError, ExplorerError
from explorer.graph.names import did_you_mean

# What a pass is tried on, to learn which ops it runs on.
_TRIVIAL = "func.func @f() { return }"


def split(pipeline: str | Sequence[str]) -> list[str]:
    """Returns the steps of a pipeline in MLIR's syntax, in `mlir-opt`'s flags, or in a list."""
    if isinstance(pipeline, list | tuple) and all(isinstance(part, str) for part in pipeline):
        pipeline = ",".join(pipeline)
    if not isinstance(pipeline, str):
        raise ExplorerError(f'A pipeline is text such as "canonicalize,cse", not {pipeline!r}.')
    steps, depth, quote = [""], 0, ""
    for character in pipeline:
        if character in "'\"" and quote in ("", character):
            quote = "" if quote else character
        depth += 0 if quote else (character in "({") - (character in ")}")
        if depth == 0 and not quote and (character == "," or character.isspace()):
            steps.append("")
        else:
            steps[-1] += character
        if depth < 0:
            break
    if depth or quote:
        raise ExplorerError(f"The brackets or quotes in the pipeline {pipeline!r} do not match.")
    found = []
    for step in filter(None, (step.lstrip("-") for step in steps)):
        flag = re.fullmatch(r"([\w-]+)=(['\"]?)(.*)\2", step, re.S)
        if flag and flag[1] == "pass-pipeline":
            found += split(flag[3])
        elif whole := re.fullmatch(r"builtin\.module\((.*)\)", step, re.S):
            found += split(whole[1])
        else:
            found.append(f"{flag[1]}{{{flag[3]}}}" if flag else step)
    return found


def apply(module: MlirModule, step: str) -> MlirModule:
    """Runs one step, by the module's own MLIR if that has the pass and by the other if not."""
    if "util.func" in module.text and "func.func" not in module.text:
        step = step.replace("func.func(", "util.func(")  # or it would match nothing, in silence
    bare = re.sub(r"\{.*?\}", "", step)
    names = names_in(step)
    having = (x for x in installed(module.tools) if all(x.accepts("", f"any({n})") for n in names))
    if (tools := next(having, None)) is None:
        remedy = "`iree-opt --help` and `mlir-opt --help` list them."
        missing = (n for n in names if not any(x.accepts("", f"any({n})") for x in installed()))
        guess = nearest_pass(next(missing, step))
        raise ExplorerError(
            f"There is no pass {step!r}.{guess} {remedy if client.version() else client.REMEDY}"
        )
    note = "" if tools is module.tools else f" Only {tools.owner}'s MLIR has it."
    try:
        module = convert_syntax(module, tools)
        return MlirModule(tools.run(module.text, _anchored(step, bare, module)), tools)
    except process.Failed as failure:
        if failure.crash:
            raise CompileError(
                f"{step} crashed ({failure.crash}) in a child process. Nothing was changed."
            ) from None
        raise CompileError(f"{step} failed: {first_error(failure)}.{note}") from None
    except CompileError as error:
        raise CompileError(f"{step} failed. {error}{note}") from None


def names_in(pipeline: str) -> list[str]:
    return re.findall(r"[\w-]+(?![\w.(-])", re.sub(r"\{.*?\}", "", pipeline))


def nearest_pass(name: str) -> str:
    """Returns a sentence that suggests a pass of a similar name, if there is one."""
    return did_you_mean(name.lower().replace("_", "-"), _pass_names())


@functools.cache
def _pass_names() -> list[str]:
    """Returns the names of IREE's passes, which include most of upstream's."""
    text = process.output_of([process.tool("iree-opt"), "--help"]).decode()
    return re.findall(r"^ {6}--([\w-]+)", text, re.M)


def _anchored(step: str, name: str, module: MlirModule) -> str:
    """Nests a function pass under the module's functions, as `mlir-opt` does for a flag."""
    tools = module.tools
    if "(" in name or tools.accepts(_TRIVIAL, name):
        return step
    kinds = {op.name for op in listing.children(module.parse().operation) if op.regions}
    kinds -= {"transform.named_sequence"}  # a script is not what a pass is meant for
    if any(tools.accepts(_TRIVIAL, f"{kind}({name})") for kind in kinds):
        return f"any({step})"
    if tools.accepts(_TRIVIAL, f"func.func({name})"):
        raise CompileError(
            "It runs on func.func ops, and this IR has none. The stages of the mlir-jit device "
            "use only upstream's dialects."
        )
    return step
