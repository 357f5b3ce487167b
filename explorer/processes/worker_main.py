"""The child's side of a `Worker`: `python worker_main.py FILES_AS_JSON [FOLDER OF sys.path]...`."""

import json
import os
import pickle
import sys
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any


def serve(files: list[str]) -> None:
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the code prints must not be taken for a reply
    names: dict[str, Any] = {}
    for number, file in enumerate(files):
        spec: Any = spec_from_file_location(f"served{number or ''}", file)
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
        names |= vars(module)
    while requests.peek(1):
        pickle.dump(_reply(names, *pickle.load(requests)), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def _reply(names: dict[str, Any], function: str, arguments: tuple[Any, ...]) -> tuple[Any, str]:
    try:
        return names[function](*arguments), ""
    except Exception as error:
        return None, str(error) or repr(error)


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    serve(json.loads(sys.argv[1]))
    os._exit(0)  # with no finalizers, which a driver may hang in
