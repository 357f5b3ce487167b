"""The `explorer` command. It imports torch only once its arguments are understood."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from explorer.command import devices, doctor, draw, ir, lab, replay, run, warm
from explorer.errors import ExplorerError

_FAILED, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="explorer", description="See what the compiler did with each line of a PyTorch model."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in (lab, draw, ir, run, replay, devices, doctor, warm):
        command.add_to(subparsers)
    words = list(sys.argv[1:] if arguments is None else arguments)
    words = lab.with_values_attached(words) if words[:1] == ["lab"] else words
    options, others = parser.parse_known_args(words)
    if others and "passed_on" not in options:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.passed_on = others

    def tell(message: object, *_: object, **__: object) -> None:
        print(f"explorer {options.command}: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = tell
            return int(options.run(options))
    except ExplorerError as error:
        tell(error)
        return _FAILED
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
