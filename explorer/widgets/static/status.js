// The foot of the widget: the selection, work in progress, and what went wrong.

import { button, fill, h } from "./dom.js";
import { few, plural } from "./format.js";

function selectionSummary(store) {
  const { label, handles } = store.selection;
  if (!label) return h("span.quiet", {}, store.overview.summary);
  const ops = store.opsOf(handles);
  const what = ops.length > 0 && ` · ${plural(ops.length, "op")}: ${few(ops.map((op) => op.name))}`;
  const unusual = store.overview.unusual.map((words) => ` · ${words}`); // before the ops, which may be cut off
  return [h("strong", {}, "▸ ", label), h("span.quiet", {}, unusual), what];
}

/** Only a widget that was given the model itself can trace it again. */
export function retraceButton(store) {
  return store.overview.views.includes("inputs") && button("Trace it again", () => store.retrace());
}

export function statusBar(store) {
  const selection = h("span.selection.grow", { "aria-live": "polite" });
  const clear = button("Clear", () => {
    clear.closest(".explorer").focus({ preventScroll: true }); // the button is about to go
    store.select();
  });
  const [task, clock] = [h("span.task", { role: "status" }), h("span.quiet")];
  const activity = h("span.row.activity", {}, h("progress"), task, clock, button("Cancel", () => store.act("Cancel")));
  let started, timer;

  function showSelection() {
    fill(selection, selectionSummary(store));
    clear.hidden = !store.selection.label;
  }

  function showActivity() {
    const text = store.get("_activity");
    started = text ? (started ?? Date.now()) : null;
    const tick = () => (clock.textContent = `${Math.floor((Date.now() - started) / 1000)} s`);
    clearInterval(timer);
    timer = text && setInterval(tick, 500);
    tick();
    task.textContent = text;
    activity.hidden = !text;
  }

  store.watch("_selection _overview", showSelection);
  store.watch("_activity", showActivity);
  store.endings.signal.addEventListener("abort", () => clearInterval(timer));
  showSelection();
  showActivity();
  return h("footer.row.bar", {}, selection, clear, activity);
}

/** The model's own failure stays for as long as its trace does; any other can be dismissed. */
export function alerts(store) {
  const element = h("div.alerts");
  const banner = ({ message, details }, action) =>
    h(
      "div.alert.row",
      { role: "alert" },
      h("div.grow", {}, h("pre.message", {}, "✗ ", message), details && h("details", {}, h("summary", {}, "Traceback"), h("pre", {}, details))),
      action,
    );
  const show = () => {
    const [{ failure }, problem] = [store.overview, store.get("_problem")];
    fill(element, failure && banner(failure), problem && banner(problem, button("Dismiss", () => store.set("_problem", null))));
  };
  store.watch("_overview _problem", show);
  show();
  return element;
}
