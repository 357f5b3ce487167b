"""The `explorer` command. It imports torch only once its arguments are understood."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from explorer.command import devices, draw, ir, replay, run
from explorer.errors import ExplorerError

_FAILED, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="explorer", description="See what the compiler did with each line of a PyTorch model."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in (draw, ir, run, devices, replay):
        command.add_to(subparsers)
    options = parser.parse_args(arguments)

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
