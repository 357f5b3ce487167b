"""`explorer run`: compiles a model, runs it, and checks its results."""

from __future__ import annotations

import argparse
from typing import Any

from explorer.command.subjects import add_subject, load

_MATCHES, _DIFFERS = 0, 1


def add_to(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="compile a model, run it and compare it with eager PyTorch",
        description="The exit status is 0 if the results match, 1 if they differ, and 2 if the "
        "model cannot be run.",
    )
    add_subject(parser)
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    parser.add_argument("--no-verify", action="store_true", help="only run it")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from explorer.graph import TensorType
    from explorer.recording.structure import named_tensors

    loaded = load(options)
    program, args, kwargs = loaded.program, loaded.inputs, loaded.kwargs
    print(program)
    # The call comes last, since it may change its arguments, or be the only one that is served.
    only_prints = loaded.is_opened and not any(map(any, program.unit.functions.values()))
    verification = None if options.no_verify or only_prints else program.verify(*args, **kwargs)
    profile = program.profile(*args, **kwargs) if options.profile else None
    for path, tensor in named_tensors(program(*args, **kwargs)):
        first = (format(x, ".4g") for x in tensor.flatten()[:4].tolist())
        values = ", ".join(first) + (", ..." if tensor.numel() > 4 else "")
        print(f"{path}: {TensorType.of(tensor)} = {values}")
    if verification is not None:
        print(verification)
    if profile is not None:
        print(profile)
    return _MATCHES if verification is None or verification.ok else _DIFFERS
