"""Parses a user's MLIR in a child process, with whichever build can, or says why none can."""

from __future__ import annotations

import re

from explorer.compiler import process
from explorer.compiler.mlir_tools import IREE, MlirModule, MlirTools
from explorer.compiler.upstream import client
from explorer.errors import CompileError, MlirError
from explorer.graph.text import printable

SEPARATOR = "// -----"
BYTECODE = b"ML\xefR"
MAX_BRACES, MAX_BRACKETS = 100, 500  # one inside another

_STRING_OR_COMMENT = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|//.*'
_BRACKET = re.compile(rf"{_STRING_OR_COMMENT}|[{{}}()\[\]]")
# A location that follows one of these signs is a value: an alias's, or an attribute's.
_LOCATION_OR_PARENTHESIS = re.compile(
    rf"{_STRING_OR_COMMENT}|[=\[,<] *loc\(|(?<![\w.$%@#!-])loc\(|[()]"
)
_UNKNOWN_DIALECT = "unregistered dialect"
_GENERIC_FORM = "Have that tool print it with --mlir-print-op-generic"
_SLIPS = re.compile("undeclared|undefined|redefinition|prior uses|does not dominate|match function")
_STABLEHLO_DUMP = re.compile(
    r"After VhloLegalizeToStablehlo.*\n((?s:.*?))(?:^// -----// |\Z)", re.M
)


def installed(preferred: MlirTools = IREE) -> list[MlirTools]:
    return list(dict.fromkeys([preferred, IREE, client.UPSTREAM])) if client.version() else [IREE]


def parts_of(text: str) -> list[str]:
    """Splits a test file at `// -----`, dropping parts of only comments. Line numbers are kept."""
    lines = text.split("\n")
    cuts = [n for n, line in enumerate(lines) if line.strip() == SEPARATOR]
    return [
        "\n" * start + "\n".join(lines[start:end])
        for start, end in zip([0, *cuts], [*cuts, len(lines)], strict=True)
        if any(line.strip() and not line.lstrip().startswith("//") for line in lines[start:end])
    ]


def checked(given: str | bytes, label: str, preferred: MlirTools = IREE) -> MlirModule:
    """Parses and verifies text or bytecode with the first build that can. A build that knows all of
    its dialects is preferred to one that has to allow unregistered ones."""
    if isinstance(given, str):
        _require_shallow(given, label)
    failures: dict[MlirTools, process.Failed] = {}
    for strict in (True, False):
        for tools in installed(preferred):
            if strict or _UNKNOWN_DIALECT in str(failures[tools]):
                try:
                    return _in_stablehlo(MlirModule(tools.run(given, "", strict), tools), label)
                except process.Failed as failure:
                    failures[tools] = failure
    errors = (_explained(label, given, failure) for failure in failures.values())
    raise max(errors, key=lambda x: (x.line, x.column))  # whichever understood more


def convert_syntax(module: MlirModule, tools: MlirTools) -> MlirModule:
    """Converts a module to another build's syntax, trying its custom and then its generic form."""
    if module.tools is tools:
        return module
    errors = []
    forms = module.text, module.printed(generic=True)
    for text, strict in ((text, strict) for strict in (True, False) for text in forms):
        if strict or has_unknown_dialect(module):
            try:
                return MlirModule(tools.run(text, "", strict), tools)
            except process.Failed as failure:
                errors.append(first_error(failure))
    raise CompileError(
        f"This IR is in the syntax of {module.tools.owner}'s MLIR, and {tools.owner}'s cannot read "
        f"it: {'; nor in its generic form: '.join(dict.fromkeys(errors))}."
    )


def without_locations(text: str) -> str:
    """Blanks out each `loc(...)`, so that parsing gives each op its own line and column."""
    pieces, kept, depth = [], 0, 0
    for token in _LOCATION_OR_PARENTHESIS.finditer(text) if "loc(" in text else ():
        if token[0] == "loc(" and not depth:
            pieces.append(text[kept : token.start()])
            kept, depth = token.start(), 1
        elif depth and token[0][0] not in '"/':
            depth += -1 if token[0] == ")" else 1
            if not depth:
                location = text[kept : token.end()].encode()  # columns count bytes
                pieces.append(re.sub(rb".", b" ", location).decode())
                kept = token.end()
    return "".join([*pieces, text[kept:]])


def first_error(failure: process.Failed) -> str:
    found = re.search(r'error: (?:(?:"[^"]*":\d+:\d+|unknown): )?(.*)', str(failure))
    return (found[1] if found else str(failure).partition("\n")[0])[:400].rstrip(".")


def has_unknown_dialect(module: MlirModule) -> bool:
    try:
        return not module.tools.run(module.text, strict=True)
    except process.Failed:
        return True


def _in_stablehlo(module: MlirModule, label: str) -> MlirModule:
    """Converts a portable artifact from VHLO to StableHLO. IREE has that pass only inside a
    pipeline, so its result is read from a dump."""
    _require_shallow(module.text, label)
    if "vhlo.func_v" not in module.text:
        return module
    options = ["--iree-stablehlo-input-transformation-pipeline", "--mlir-print-ir-after-all"]
    options += ["--mlir-print-debuginfo", "--mlir-print-local-scope"]
    try:
        dumps = process.run([process.tool("iree-opt"), *options], module.text)[1]
    except process.Failed as failure:  # most often in a later pass
        dumps = failure.diagnostics
    found = _STABLEHLO_DUMP.search(dumps)
    return MlirModule(IREE.run(found[1])) if found else module


def _require_shallow(text: str, label: str) -> None:
    braces = brackets = 0
    for token in _BRACKET.finditer(text):
        sign = token[0]
        braces += (sign == "{") - (sign == "}")
        brackets += (sign in "([") - (sign in ")]")
        if braces > MAX_BRACES or brackets > MAX_BRACKETS:
            line = text.count("\n", 0, token.start()) + 1
            raise MlirError(
                f"{label}, line {line}: it is nested past the limit of {MAX_BRACES} regions or "
                f"{MAX_BRACKETS} brackets. Move the inner part into a function of its own.",
                line,
            )


def _explained(label: str, given: str | bytes, failure: process.Failed) -> MlirError:
    if isinstance(given, bytes):
        return MlirError(
            f"{label} is MLIR bytecode that cannot be read: {first_error(failure)}. It is damaged, "
            f"or comes from another version of MLIR or a tool with other dialects. {_GENERIC_FORM}."
        )
    found = re.search(r'(?:<stdin>|"-"):(\d+):(\d+)\)?: (?:error: )?(.*)', str(failure))
    if not found and (bare := without_locations(given)) != given:
        try:  # the verifier named the place that an op's location claims
            IREE.run(bare)
        except process.Failed as own:
            return _explained(label, bare, own)
    if not found:
        return MlirError(f"{label} is not valid MLIR: {failure.crash or first_error(failure)}")
    line, column = int(found[1]), int(found[2])
    shown = "".join(given.split("\n")[line - 1 : line]).encode()
    # Columns count bytes, and a long line is shown only near the place.
    left, right = (x.decode(errors="ignore") for x in (shown[: column - 1], shown[column - 1 :]))
    left, right = (printable(x.replace("\t", " ")) for x in (left.lstrip()[-50:], right[:40]))
    message = f"{label}, line {line}: {found[3].strip()}\n    {left}{right}\n    {' ' * len(left)}^"
    return MlirError(message + _advice(found[3]), line, column)


def _advice(problem: str) -> str:
    if dialect := re.search(r"Dialect `(\w+)' not found", problem):
        return (
            f"\nOnly a tool that has the {dialect[1]} dialect can read its custom syntax. "
            f'{_GENERIC_FORM}, as "{dialect[1]}.op"(%x) : (i32) -> i32.'
        )
    if _SLIPS.search(problem):
        return ""
    tried = " nor ".join(f"{tools.owner}'s" for tools in installed())
    return (
        "\nIf another tool reads this, it is a version problem: it is not in the syntax of "
        f"{tried} MLIR. {_GENERIC_FORM}, which changes less."
    )
