"""Checks a user's MLIR and runs a user's passes, always in a child process."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from explorer.compiler import listing, process
from explorer.compiler.upstream import pipeline as upstream
from explorer.compiler.upstream.client import ask
from explorer.errors import CompileError, ExplorerError
from explorer.graph.text import printable

_UNKNOWN_PASS = "does not refer to a registered pass"
_WRONG_ANCHOR = re.compile(r"restricted to '([\w.]+)'|unable to schedule pass")


class MlirError(CompileError):
    """MLIR that does not parse or verify. `line` and `column` count from 1; 0 is unknown."""

    def __init__(self, label: str, text: str, failure: process.Failed) -> None:
        found = re.search(r'(?:<stdin>|"-"):(\d+):(\d+)\)?: (?:error: )?(.*)', str(failure))
        self.line, self.column = (int(found[1]), int(found[2])) if found else (0, 0)
        if not found:
            super().__init__(f"{label} is not valid MLIR: {_complaint(failure)}")
            return
        shown = "".join(text.split("\n")[self.line - 1 : self.line]).encode()
        # Columns count bytes, and a long line is shown only near the place.
        left, right = (
            x.decode(errors="ignore") for x in (shown[: self.column - 1], shown[self.column - 1 :])
        )
        left, right = (printable(x.replace("\t", " ")) for x in (left[-60:], right[:60]))
        super().__init__(
            f"{label}, line {self.line}: {found[3]}\n    {left}{right}\n    {' ' * len(left)}^"
        )


class Module(NamedTuple):
    text: str  # valid, and with locations
    upstream: bool  # in the syntax of upstream's MLIR, which is older than IREE's


def checked(text: str, label: str, prefer_upstream: bool = False) -> Module:
    """The text as the first MLIR that can read it prints it."""
    errors = []
    for use_upstream in _tools(prefer_upstream):
        try:
            return Module(_run(text, "", use_upstream), use_upstream)
        except process.Failed as failure:
            errors.append(MlirError(label, text, failure))
    raise max(errors, key=lambda error: error.line)  # whichever understood more


def restated(module: Module, for_upstream: bool) -> Module:
    """The module in the syntax of one MLIR, or as it is if that one cannot take it."""
    if module.upstream != for_upstream:
        for text in (module.text, listing.generic_text(*module)):
            with contextlib.suppress(process.Failed):
                return Module(_run(text, "", for_upstream), for_upstream)
    return module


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


def apply(module: Module, step: str) -> Module:
    """Runs one step, by the module's own MLIR if that has the pass and by the other if not."""
    if "util.func" in module.text and "func.func" not in module.text:
        step = step.replace("func.func(", "util.func(")  # or it would match nothing, in silence
    for use_upstream in _tools(module.upstream):
        try:
            text = restated(module, use_upstream).text
            return Module(_run_anchored(text, step, use_upstream), use_upstream)
        except process.Failed as failure:
            if _UNKNOWN_PASS in str(failure):
                continue
            if failure.crash:
                raise CompileError(
                    f"{step} crashed ({failure.crash}) in a child process. Nothing was changed."
                ) from None
            other = "upstream's" if use_upstream else "IREE's"
            note = f" Only {other} MLIR has it." if use_upstream != module.upstream else ""
            raise CompileError(f"{step} failed: {_complaint(failure)}.{note}") from None
    remedy = "`iree-opt --help` and `mlir-opt --help` list them."
    raise ExplorerError(
        f"There is no pass {step!r}. {remedy if upstream.version() else upstream.REMEDY}"
    )


def _run_anchored(text: str, step: str, use_upstream: bool) -> str:
    """A pass for functions is nested under them, as `mlir-opt` does it for a flag."""
    try:
        return _run(text, step, use_upstream)
    except process.Failed as failure:
        if "(" in step.partition("{")[0] or not (wanted := _WRONG_ANCHOR.search(str(failure))):
            raise
        if wanted[1] and wanted[1] not in text:
            raise CompileError(
                f"{step} runs on {wanted[1]} ops, and this IR has none. The stages of the "
                "mlir-jit device use only upstream's dialects."
            ) from None
        return _run(text, f"{wanted[1] or 'any'}({step})", use_upstream)


def _run(text: str, pipeline: str, use_upstream: bool) -> str:
    if use_upstream:
        return ask("run_passes", text, [pipeline])[0]
    return upstream.iree_opt(text, pipeline)


def _tools(prefer_upstream: bool) -> list[bool]:
    return [prefer_upstream, not prefer_upstream] if upstream.version() else [False]


def _complaint(failure: process.Failed) -> str:
    found = re.search(r'error: (?:(?:"[^"]*":\d+:\d+|unknown): )?(.*)', str(failure))
    return (found[1] if found else str(failure).partition("\n")[0])[:400].rstrip(".")
