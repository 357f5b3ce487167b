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

from explorer.analysis.tables import plural
from explorer.errors import ExplorerError
from explorer.files import write_atomically
from explorer.widgets.documents import catalog
from explorer.widgets.documents.source_text import source_document
from explorer.widgets.frontend import bundle
from explorer.widgets.frontend.protocol import (
    Agreement,
    Document,
    DocumentKey,
    FigureSettings,
    Results,
    RunCard,
)
from explorer.widgets.frontend.views import CHANGE, VIEWS, Feature
from explorer.widgets.handout import constants
from explorer.widgets.handout.published_source import PublishedSource
from explorer.widgets.state.view_state import ViewState
from explorer.widgets.state.workloads import Workload

FORMAT_VERSION = 1
_PUBLIC_TRAITS = (
    *("stage", "device", "optimize", "disable", "function", "theme", "presenting"),
    *("_selection", "_is_part", "_still", "_versions"),
)

# With no kernel to lay a graph out, the page has these in place of opening modules one by one.
_DETAIL_LEVELS: list[dict[str, int]] = [{}, {"depth": 1}, {"depth": 2}, {"depth": 3}]
_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/<>*)\]…-])(/[\w.@+~-]+)(?:/[\w.@+~-]+)*/(?=[\w.@+~-])")
_QUOTED_FOLDER = re.compile(r"""(?<=["'])~?/(?=[\w.])[^"'<>\n]*/(?=[^"'<>\n/]*["'])""")
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="explorer handout {version}">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<meta name="description" content="{contents}">
<title>{title}</title>
<body style="height: 100vh; margin: 0">
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="state">{state}</script>
<script type="module">
{script}
const savedState = JSON.parse(document.getElementById("state").textContent);
const spellOut = (part) => {{
  if (typeof part?.handles === "number") part.handles = savedState.handleLists[part.handles];
  else if (part && typeof part === "object") Object.values(part).forEach(spellOut);
}};
spellOut(savedState._overview);
render({{ model: offlineModel(savedState), el: document.body }});
</script>
</html>
"""


def save(
    path: str | os.PathLike[str],
    state: ViewState,
    traits: dict[str, Any],
    seen: Sequence[tuple[DocumentKey, Document]],
) -> str:
    """Says what went in. Passes and values go in only if they have been `seen`: making all of
    them would take too long."""
    if not isinstance(path, str | os.PathLike) or not Path(path).expanduser().parent.is_dir():
        raise ExplorerError(f"save_html() needs a file in a folder that exists, not {path!r}.")
    workload = state.workload
    if workload.unopened:
        raise workload.unopened.error
    source = PublishedSource(workload)
    included = [
        (("source",), source_document(workload, source.excerpt)),
        *_documents(state, traits["_edits"][-1]),
        *seen,
    ]
    dropped, kinds = (
        {view.name for view in VIEWS if view.purpose == CHANGE},
        {x[0] for x, _ in seen},
    )
    dropped.add("threads")  # each choice is simulated on demand
    dropped.update(() if "passes" in kinds else ["passes"])
    dropped.update(() if "value" in kinds else ["values"])
    dropped.update(() if traits["_runs"] else ["results"])
    views = [view for view in traits["_overview"]["views"] if view not in dropped]
    spare = iter(view for view in ("ir", "graph", "source") if view not in traits["panes"])
    overview = {**catalog.overview(state), "views": views, "stamp": {}, "documents": included}
    overview["refusal"] = ""
    overview["failure"] = workload.failure and workload.failure.describe_in_public()
    steps = [{**row, "code": ""} for row in traits["_history"].get("rows", ())]
    # Each trait is named, so that a new one is not published unseen.
    traits = {
        **{name: traits[name] for name in _PUBLIC_TRAITS},
        "panes": [x if x.partition(":")[0] in views else next(spare) for x in traits["panes"]],
        "_overview": overview,
        "_runs": _public_results(traits["_runs"], workload),
        "_history": {**traits["_history"], "rows": steps},
        "_drafts": [],
        "_edits": traits["_edits"][-1:],
        "_variants": [],
        "_activity": "",
        "_problem": None,
    }
    whole_file = [workload.title] if workload.opened or workload.file else []
    contents = _contents(traits, whole_file + source.contents)
    if workload.opened and constants.are_in(workload.opened.text):
        overview["documents"] = constants.left_out(included)
        contents += f"\n{constants.NOTICE}"
    stacks = (source.stack for op in workload.graph.linked_ops for source in op.sources)
    lists: dict[tuple[int, ...], int] = {}
    traits |= {"_overview": _with_shared_handles(overview, lists), "handleLists": list(lists)}
    text = _page(traits, contents, {frame.file for stack in stacks for frame in stack})
    write_atomically(path, text.encode(errors="replace"))
    return f"{Path(path).name} holds:\n{contents}"


def _with_shared_handles(part: Any, lists: dict[tuple[int, ...], int]) -> Any:
    """Replaces each long list of handles with its index in `lists`, as many lines share one."""
    if isinstance(part, list | tuple):
        return [_with_shared_handles(item, lists) for item in part]
    if not isinstance(part, dict):
        return part
    if len(part.get("handles", ())) > 3:
        return {**part, "handles": lists.setdefault(tuple(part["handles"]), len(lists))}
    return {key: _with_shared_handles(value, lists) for key, value in part.items()}


def _contents(traits: dict[str, Any], source: Sequence[str]) -> str:
    overview = traits["_overview"]
    extras = {
        "kernels": "The kernels",
        "passes": "The passes that were looked at",
        "results": "The verdicts and times of the last run",
        "steps": "The table of steps",
        "values": "The ranges, histograms and heat maps of the values that were looked at",
    }
    parts = [
        *(f"Source from {piece}" for piece in source),
        f"The IR and the graph of {plural(len(overview['stages']), 'stage')}, with the names and "
        "types of inputs, the settings of modules and the arguments of ops",
        *(words for view, words in extras.items() if view in overview["views"]),
        *([overview["failure"]["message"]] if overview["failure"] else []),
    ]
    listed = "".join(f"  {part}\n" for part in parts)
    others = "other values" if "values" in overview["views"] else "weights, output values"
    return f"{listed}It has no other code, and no {others} or local folders."


def _public_results(results: Results, workload: Workload) -> Results:
    """Strips the results for publishing, since mismatches and errors quote values and code."""

    def verdict(agreement: Agreement | None) -> Agreement | None:
        if not agreement or (agreement["ok"] and not agreement["handles"]):
            return agreement
        ops = (workload.graph.all_ops[handle] for handle in agreement["handles"])
        return {**agreement, "detail": "".join(f"See {op.name} at {op.source}." for op in ops)}

    runs: list[RunCard] = [
        {
            **run,
            "outputs": [{**output, "values": ""} for output in run["outputs"]],
            "printed": "",
            "failures": dict.fromkeys(run["failures"], ""),
            "agreement": verdict(run["agreement"]),
        }
        for run in results.get("runs", ())
    ]
    return {"runs": runs, "comparison": verdict(results.get("comparison"))}


def _documents(state: ViewState, edits: FigureSettings) -> Iterator[tuple[DocumentKey, Document]]:
    workload = state.workload
    stages, has_program = state.stages, Feature.PROGRAM in workload.features
    wanted: dict[tuple[Any, ...], bool] = {
        ("debug",): Feature.TRACE in workload.features,
        **{("ir", stage): True for stage in stages},
        ("ir", "torch", True): has_program and "torch" in stages,
        ("kernels",): has_program,
        ("profile",): bool(state.known_profile),
    }
    yield from ((key, catalog.make(state, key)) for key in wanted if wanted[key])
    for stage, theme in itertools.product(stages, ("light", "dark")):
        for options in _DETAIL_LEVELS if stage in workload.first_stages else [{}]:
            request = ("graph", stage, theme, {**edits, **options})
            try:
                yield request, catalog.make(state, request)
            except ExplorerError as error:  # one graph that cannot be drawn spoils no other
                yield request, {"refusal": str(error)}


def _page(traits: dict[str, Any], contents: str, files: Iterable[str]) -> str:
    """`files` are those of the user's code, whose folders are as private as the usual ones."""
    folders = {str(Path.home()), os.getcwd(), sys.prefix, tempfile.gettempdir()}
    folders.update(os.path.dirname(file) for file in files if os.path.isabs(file))
    # A folder's name may hold spaces, which the general pattern would stop at.
    deep = sorted((x for x in folders if len(re.findall(r"[/\\]", x)) > 1), key=len, reverse=True)
    known = re.compile(
        rf"(?:{'|'.join(map(re.escape, deep)) or '$^'})(?:[/\\][\w.@+~-]+(?=[/\\]))*"
    )

    def scrub(thing: Any) -> Any:
        if isinstance(thing, dict):
            return {key: scrub(value) for key, value in thing.items()}
        if isinstance(thing, list | tuple):
            return [scrub(item) for item in thing]
        if isinstance(thing, str) and ("/" in thing or "\\" in thing):
            return _ABSOLUTE_PATH.sub(
                _without_folder, known.sub("…", _QUOTED_FOLDER.sub("…/", thing))
            )
        return thing

    return _PAGE.format(
        version=FORMAT_VERSION,
        contents=html.escape(scrub(contents)),
        title=html.escape(scrub(traits["_overview"]["title"])),
        state=json.dumps(scrub(traits), separators=(",", ":")).replace("<", "\\u003c"),
        script=bundle.script(),
    )


def _without_folder(match: re.Match[str]) -> str:
    return "…/" if os.path.isdir(match[1]) else match[0]
