"""Checks a user's MLIR and runs a user's passes, always in a child process."""

from __future__ import annotations

import re
from collections.abc import Sequence

from explorer.compiler import listing, process
from explorer.compiler.mlir_tools import IREE, MlirModule, MlirTools
from explorer.compiler.upstream import client
from explorer.errors import CompileError, ExplorerError, MlirError
from explorer.graph.text import printable

# What a pass is tried on, to learn which ops it runs on.
_TRIVIAL = "func.func @f() { return }"


def checked(text: str, label: str, preferred: MlirTools = IREE) -> MlirModule:
    """The text as the first MLIR that can read it prints it."""
    errors = []
    for tools in _installed(preferred):
        try:
            return MlirModule(tools.run(text), tools)
        except process.Failed as failure:
            errors.append(_located(label, text, failure))
    raise max(errors, key=lambda error: error.line)  # whichever understood more


def restated(module: MlirModule, tools: MlirTools) -> MlirModule:
    """In another MLIR's syntax. Some ops have kept their own form since, and some the generic."""
    if module.tools is tools:
        return module
    complaints = []
    for text in (module.text, module.printed(generic=True)):
        try:
            return MlirModule(tools.run(text), tools)
        except process.Failed as failure:
            complaints.append(_complaint(failure))
    raise CompileError(
        f"This IR is in the syntax of {module.tools.owner}'s MLIR, and {tools.owner}'s cannot read "
        f"it: {'; nor in its generic form: '.join(dict.fromkeys(complaints))}."
    )


def split(pipeline: str | Sequence[str]) -> list[str]:
    """The steps of a pipeline in MLIR's syntax, of `mlir-opt`'s flags, or of a list of either."""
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
    names = re.findall(r"[\w-]+(?![\w.(-])", bare)
    having = (x for x in _installed(module.tools) if all(x.accepts("", f"any({n})") for n in names))
    if (tools := next(having, None)) is None:
        remedy = "`iree-opt --help` and `mlir-opt --help` list them."
        raise ExplorerError(
            f"There is no pass {step!r}. {remedy if client.version() else client.REMEDY}"
        )
    note = "" if tools is module.tools else f" Only {tools.owner}'s MLIR has it."
    try:
        module = restated(module, tools)
        return MlirModule(tools.run(module.text, _anchored(step, bare, module)), tools)
    except process.Failed as failure:
        if failure.crash:
            raise CompileError(
                f"{step} crashed ({failure.crash}) in a child process. Nothing was changed."
            ) from None
        raise CompileError(f"{step} failed: {_complaint(failure)}.{note}") from None
    except CompileError as error:
        raise CompileError(f"{step} failed. {error}{note}") from None


def _anchored(step: str, name: str, module: MlirModule) -> str:
    """A pass for functions is nested under them, as `mlir-opt` does it for a flag."""
    tools = module.tools
    if "(" in name or tools.accepts(_TRIVIAL, name):
        return step
    kinds = {op.name for op in listing.children(module.parse().operation) if op.regions}
    if any(tools.accepts(_TRIVIAL, f"{kind}({name})") for kind in kinds):
        return f"any({step})"
    if tools.accepts(_TRIVIAL, f"func.func({name})"):
        raise CompileError(
            "It runs on func.func ops, and this IR has none. The stages of the mlir-jit device "
            "use only upstream's dialects."
        )
    return step


def _installed(preferred: MlirTools) -> list[MlirTools]:
    return list(dict.fromkeys([preferred, IREE, client.UPSTREAM])) if client.version() else [IREE]


def _located(label: str, text: str, failure: process.Failed) -> MlirError:
    found = re.search(r'(?:<stdin>|"-"):(\d+):(\d+)\)?: (?:error: )?(.*)', str(failure))
    if not found:
        return MlirError(f"{label} is not valid MLIR: {_complaint(failure)}")
    line, column = int(found[1]), int(found[2])
    shown = "".join(text.split("\n")[line - 1 : line]).encode()
    # Columns count bytes, and a long line is shown only near the place.
    left, right = (x.decode(errors="ignore") for x in (shown[: column - 1], shown[column - 1 :]))
    left, right = (printable(x.replace("\t", " ")) for x in (left[-60:], right[:60]))
    message = f"{label}, line {line}: {found[3]}\n    {left}{right}\n    {' ' * len(left)}^"
    return MlirError(message, line, column)


def _complaint(failure: process.Failed) -> str:
    found = re.search(r'error: (?:(?:"[^"]*":\d+:\d+|unknown): )?(.*)', str(failure))
    return (found[1] if found else str(failure).partition("\n")[0])[:400].rstrip(".")
