"""The widget as one HTML file that needs no kernel and no network."""

from __future__ import annotations

import html
import itertools
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from explorer.errors import ExplorerError
from explorer.files import write_whole
from explorer.widgets import bundle, documents
from explorer.widgets.bench import Bench

FORMAT_VERSION = 1

# With no kernel to lay a graph out, the page has these in place of opening modules one by one.
_DETAIL_LEVELS: list[dict[str, int]] = [{}, {"depth": 1}, {"depth": 2}, {"depth": 3}]
_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/<>*)\]…-])(/[\w.@+~-]+)(?:/[\w.@+~-]+)*/(?=[\w.@+~-])")
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="explorer handout {version}">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<title>{title}</title>
<body style="height: 100vh; margin: 0">
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="state">{state}</script>
<script type="module">
{script}
const savedState = JSON.parse(document.getElementById("state").textContent);
render({{ model: offlineModel(savedState), el: document.body }});
</script>
</html>
"""


def save(
    path: str | os.PathLike[str],
    bench: Bench,
    state: dict[str, Any],
    passes: Sequence[tuple[Any, documents.Document]],
) -> None:
    """`passes` are those that have been looked at: replaying all of them would take too long."""
    if not isinstance(path, str | os.PathLike) or not Path(path).expanduser().parent.is_dir():
        raise ExplorerError(f"save_html() needs a file in a folder that exists, not {path!r}.")
    subject = bench.subject
    included = [*_documents(bench), *passes]
    overview = documents.overview(bench)
    dropped = {"edit", "inputs", *(() if passes else ["passes"])}
    dropped.update(() if state["_runs"] else ["results"])
    views = [view for view in state["_subject"]["views"] if view not in dropped]
    spare = iter(view for view in ("ir", "graph", "source") if view not in state["panes"])
    runs = [
        {**run, "outputs": [{**output, "values": ""} for output in run["outputs"]]}
        for run in state["_runs"].get("runs", ())
    ]
    state = {
        **state,
        "panes": [x if x.partition(":")[0] in views else next(spare) for x in state["panes"]],
        "_subject": {**overview, "views": views, "revision": 1, "documents": included},
        "_runs": {**state["_runs"], "runs": runs},
        "_activity": "",
        "_problem": None,
    }
    stacks = (source.stack for op in subject.graph.ops for source in op.sources)
    text = _page(state, {frame.file for stack in stacks for frame in stack})
    write_whole(path, text.encode())


def _documents(bench: Bench) -> Iterator[tuple[Any, documents.Document]]:
    subject = bench.subject
    stages = subject.stages(bench.device)
    requests: list[tuple[Any, ...]] = [(x,) for x in ("source", "debug") if x in subject.views]
    requests += [("ir", stage) for stage in stages]
    requests += [("ir", "torch", True)] * ("torch" in stages and "kernels" in subject.views)
    requests += [("kernels",)] * ("kernels" in subject.views)
    requests += [("profile",)] * ((bench.device, bench.optimize) in subject.profiles)
    for request in requests:
        yield request, documents.make(bench, *request)
    for stage, theme in itertools.product(stages, ("light", "dark")):
        for options in _DETAIL_LEVELS if stage in subject.first_stages() else [{}]:
            request = ("graph", stage, theme, options)
            try:
                yield request, documents.make(bench, *request)
            except ExplorerError as error:  # one graph that cannot be drawn spoils no other
                yield request, {"refusal": str(error)}


def _page(state: dict[str, Any], files: Iterable[str]) -> str:
    """`files` are those of the user's code, whose folders are as private as the usual ones."""
    folders = {str(Path.home()), os.getcwd(), sys.prefix, tempfile.gettempdir()}
    folders.update(os.path.dirname(file) for file in files if os.path.isabs(file))
    # A folder's name may hold spaces, which the general pattern would stop at.
    ordered = sorted((folder for folder in folders if folder.count("/") > 1), key=len, reverse=True)
    known = re.compile("|".join(map(re.escape, ordered)) or "$^")

    def scrub(thing: Any) -> Any:
        if isinstance(thing, dict):
            return {key: scrub(value) for key, value in thing.items()}
        if isinstance(thing, list | tuple):
            return [scrub(item) for item in thing]
        if isinstance(thing, str) and "/" in thing:
            return _ABSOLUTE_PATH.sub(_without_folder, known.sub("…", thing))
        return thing

    return _PAGE.format(
        version=FORMAT_VERSION,
        title=html.escape(scrub(state["_subject"]["title"])),
        state=json.dumps(scrub(state), separators=(",", ":")).replace("<", "\\u003c"),
        script=bundle.script(),
    )


def _without_folder(match: re.Match[str]) -> str:
    return "…/" if os.path.isdir(match[1]) else match[0]
