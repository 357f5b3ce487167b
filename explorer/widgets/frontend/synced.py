"""What the browser and the kernel share: a few traits, and requests with their replies."""

from __future__ import annotations

import threading
import traceback
import uuid
from collections.abc import Callable
from typing import Any

import traitlets

from explorer.errors import Cancelled, ExplorerError
from explorer.widgets.frontend import bundle
from explorer.widgets.frontend.outbox import Outbox
from explorer.widgets.frontend.protocol import ACTIONS, Problem, Request
from explorer.widgets.frontend.views import VIEWS
from explorer.widgets.notebook.lifetime import Transient
from explorer.widgets.state.stamps import OutdatedTrace

_LONGEST_MESSAGE = 1000

# Runs a piece of work, and sends its result or its error to the view that asked for it.
Reply = Callable[[Callable[[], Any]], None]


class SyncedWidget(Transient):
    _esm = bundle.script() + "\nexport default { render };\n"

    panes = traitlets.Any(("graph", "ir")).tag(sync=True)
    stage = traitlets.Unicode().tag(sync=True)
    device = traitlets.Unicode().tag(sync=True)
    function = traitlets.Unicode().tag(sync=True)
    optimize = traitlets.Bool(True).tag(sync=True)
    disable = traitlets.Any(()).tag(sync=True)
    theme = traitlets.Enum(["auto", "light", "dark"], "auto").tag(sync=True)
    presenting = traitlets.Bool(False).tag(sync=True)

    _overview = traitlets.Dict().tag(sync=True)
    _selection: Any = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    _activity = traitlets.Unicode().tag(sync=True)
    _problem: Any = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    _runs: Any = traitlets.Dict().tag(sync=True)
    _drafts = traitlets.Any(()).tag(sync=True, echo_update=False)  # an echo would undo typing
    _edits = traitlets.Any(({},)).tag(sync=True, echo_update=False)  # each state, for undo
    _name = traitlets.Unicode().tag(sync=True)  # a Python expression that means the widget
    _versions: Any = traitlets.Dict().tag(sync=True)  # what a result's stamp is compared with
    _variants: Any = traitlets.List().tag(sync=True)
    _steer_form = traitlets.Any(()).tag(sync=True, echo_update=False)  # target, flags, schedule
    _history = traitlets.Dict().tag(sync=True)
    _is_part = traitlets.Bool(False).tag(sync=True)
    _still = traitlets.Unicode().tag(sync=True)  # names the picture that the live widget hides

    def __init__(self, **traits: Any) -> None:
        # With these, a layout box may stretch or shrink the widget.
        layout = {"height": "510px", "width": "auto", "min_width": "0", "flex": "1 1 auto"}
        self._outbox = Outbox()
        super().__init__(_still=uuid.uuid4().hex, layout=layout, **traits)
        self.on_msg(self._on_request)

    def open(self) -> None:
        super().open()
        # ipykernel 7.4 hands a comm's messages to the thread that last sent on it. While a cell
        # waits in run(), Cancel would queue behind that cell. Use the subshell that it was sent to.
        if hasattr(self.comm, "_reply_subshell_for"):
            self.comm._reply_subshell_for = lambda _, chosen_by_browser: chosen_by_browser

    @traitlets.validate("panes")
    def _known_views(self, proposal: Any) -> tuple[str, ...]:
        panes = proposal["value"]
        panes = [panes] if isinstance(panes, str) else panes
        is_short_list = isinstance(panes, list | tuple) and len(panes) in (1, 2)
        names = [view.name for view in VIEWS]
        if not is_short_list or any(str(pane).partition(":")[0] not in names for pane in panes):
            raise ExplorerError(
                f"panes holds one or two of {', '.join(names)}, not {proposal['value']!r}."
            )
        return tuple(panes)

    def serve(self, request: Request, reply: Reply) -> None:
        raise NotImplementedError

    def _on_request(self, _: Any, request: dict[str, Any], buffers: Any) -> None:
        def reply(work: Callable[[], Any]) -> None:
            try:
                result = work()
                buffers = [result] if isinstance(result, bytes) else []
                self._reply({"id": request["id"], "result": {} if buffers else result}, buffers)
            except Exception as error:
                self._reply({"id": request["id"], "error": describe_error(error)}, [])

        self._outbox.forget_delivered(request["id"], awaited := request.get("awaited", ()))
        if "action" in request:
            self.serve(ACTIONS[request["action"]](*request["values"]), reply)
            return
        traits, replies = self._outbox.take(awaited)  # it is a poll
        if traits:
            self.send_state(traits)
        for message in (*replies, ({"id": request["id"]}, [])):
            self.send(*message)

    def _reply(self, content: dict[str, Any], buffers: list[bytes]) -> None:
        self.send(content, buffers)
        if _is_in_background():
            self._outbox.keep_reply((content, buffers))

    def notify_change(self, change: Any) -> None:
        if _is_in_background() and change["name"] in self.keys:
            self._outbox.keep_trait(change["name"])
        super().notify_change(change)

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """ipywidgets would send an observer's exception to the log, which nobody sees."""
        try:
            super().set_state(sync_data)
        except Exception as error:
            self._problem = describe_error(error)
            self.send_state([name for name in sync_data if name in self.keys])


class Part(SyncedWidget):
    """One view of an explorer, for use in a layout. All but the choice of view is shared."""

    def __init__(self, whole: SyncedWidget, view: str) -> None:
        own = ("panes", "_is_part", "_still")
        shared = [name for name in SyncedWidget.class_own_traits(sync=True) if name not in own]
        state = {name: getattr(whole, name) for name in shared}
        super().__init__(panes=view, _is_part=True, **state)
        self.layout.flex, self.layout.height = "1 1 400px", "400px"
        self._links = [traitlets.link((whole, name), (self, name)) for name in shared]

    def serve(self, request: Request, reply: Reply) -> None:
        if self._links:
            self._links[0].source[0].serve(request, reply)
        else:
            reply(_refuse_as_closed)

    def close(self) -> None:
        """A layout outlives its cell's output, and must not keep the whole explorer alive."""
        links, self._links = getattr(self, "_links", []), []
        for link in links:
            link.unlink()
        super().close()

    def __repr__(self) -> str:
        return f"The {self.panes[0]} view of {self._overview.get('title')}. Run the cell to see it."


def _is_in_background() -> bool:
    return threading.current_thread().name.startswith("explorer")


def _refuse_as_closed() -> None:
    raise ExplorerError("This part was closed. Make another with part().")


def describe_error(error: BaseException) -> Problem:
    """Describes an error for the browser. One that is not ours gets its type and traceback."""
    stamped: Any = {"stamp": error.stamp} if hasattr(error, "stamp") else {}
    if isinstance(error, ExplorerError):
        return {
            **stamped,
            "message": str(error),
            "line": getattr(error, "line", None),
            "isCancellation": isinstance(error, Cancelled),
            "isStale": isinstance(error, OutdatedTrace),
        }
    return {
        **stamped,
        "message": f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE],
        "details": "".join(traceback.format_exception(error)),
    }
