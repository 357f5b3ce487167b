"""The child's side of a `Worker`: `python worker_main.py FILE [FOLDER OF sys.path]...`."""

import os
import pickle
import sys
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any


def serve(file: str) -> None:
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the code prints must not be taken for a reply
    spec: Any = spec_from_file_location("served", file)
    module = sys.modules["served"] = module_from_spec(spec)
    spec.loader.exec_module(module)
    while requests.peek(1):
        pickle.dump(_reply(module, *pickle.load(requests)), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def _reply(module: object, function: str, arguments: tuple[Any, ...]) -> tuple[Any, str]:
    try:
        return getattr(module, function)(*arguments), ""
    except Exception as error:
        return None, str(error) or repr(error)


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    serve(sys.argv[1])
    os._exit(0)  # with no finalizers, which a driver may hang in
