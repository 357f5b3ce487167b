"""Adds a user's flags to a target, once the compiler is known to take them."""

from __future__ import annotations

import difflib
import functools
import re
import shlex
from dataclasses import replace
from typing import Any

from explorer.compiler import pipelines, process
from explorer.compiler.mlir_tools import EMPTY, IREE
from explorer.compiler.parsing import first_error
from explorer.compiler.toolchain import Job, toolchain_of
from explorer.errors import CompileError
from explorer.target import Target, processors
from explorer.target.model import flag_name

_DASHES = "-\N{EN DASH}\N{EM DASH}"  # a slide or a web page may have joined two into one


def with_flags(target: Target, given: Any) -> Target:
    """Returns the target with the user's flags, given as a list or as shell text."""
    if not given:
        return target
    if not isinstance(given, str | list | tuple) or not all(isinstance(x, str) for x in given):
        raise CompileError(f'flags= is a list such as ["--iree-opt-level=O1"], not {given!r}.')
    flags: list[str] = []
    try:
        words = shlex.split(given) if isinstance(given, str) else [x.strip() for x in given]
    except ValueError as error:
        raise CompileError(f"The flags cannot be read: {error}.") from None
    for word in filter(None, words):
        if word[0] in _DASHES or "=" in word or not flags or "=" in flags[-1]:
            flags.append(f"--{word.lstrip(_DASHES)}")
        else:  # a value that follows its flag
            flags[-1] += f"={word}"
    return _checked(target, (*target.user_flags, *flags))


@functools.lru_cache(maxsize=64)
def _checked(target: Target, flags: tuple[str, ...]) -> Target:
    toolchain = toolchain_of(target)
    known = toolchain.known_flags()
    for name in map(flag_name, flags):
        if name not in known:
            allowed = [x for x in known if not known[x]]
            nearest = difflib.get_close_matches(name.lower(), allowed, 1, cutoff=0)[0]
            raise CompileError(f"{target.name} has no flag --{name}. Did you mean --{nearest}?")
        if known[name]:
            raise CompileError(f"--{name} cannot be given: {known[name]}.")
    for flag in (x for x in flags if flag_name(x).endswith("pass-pipeline")):
        _require_passes(flag)
    steered = processors.as_flagged(replace(target, user_flags=flags))
    try:
        toolchain.compile(Job(EMPTY, steered, steered.flags_for(optimize=True)))
    except process.Failed as failure:
        reason = re.sub(r"^\S*iree-compile\S*: ", "", first_error(failure))
        raise CompileError(f"The compiler refuses {shlex.join(flags)}: {reason}.") from None
    return steered


def _require_passes(flag: str) -> None:
    """Checks a pipeline's passes, since IREE silently ignores a pipeline that it cannot read."""
    pipeline = flag.partition("=")[2]
    for name in pipelines.names_in(pipeline):
        if not IREE.accepts("", f"any({name})"):
            raise CompileError(f"There is no pass {name!r}.{pipelines.nearest_pass(name)}")
        if re.search("demote|promote|convert-f\\d|narrow", name):
            raise CompileError(f"{name} changes what the numbers mean. Cast the model instead.")
