// Choose a device, compile, run, and see the outputs beside eager's and another device's.

import { button, facts, field, fill, h, menu, offer } from "../dom.js";
import { duration } from "../format.js";
import { retraceButton } from "../status.js";
import { View } from "./view.js";

const LEVELS = [["fast", "Optimized"], ["plain", "Plain IR"]];

function verdict(agreement, view) {
  const { ok, isStale, isWarning, summary, detail, handles } = agreement;
  const [style, sign, label] = isWarning ? ["warning", "⚠ ", "first NaN"] : ok ? ["good", "✓ "] : ["error", "✗ ", "first mismatch"];
  const locate = handles?.length > 0 && button("Select that op", () => view.store.select(label, agreement, view));
  return h("div.verdict", {}, h(`strong.${style}`, {}, sign, summary), h("p", {}, detail), isStale && retraceButton(view.store), locate);
}

export function runCard(run, view) {
  const output = ({ name, type, values }) => h("div.output", {}, h("code", {}, `${name}: ${type}`), values && h("pre", {}, values));
  const notes = [...run.notes, ...Object.entries(run.failures).map((parts) => parts.filter(Boolean).join(": "))];
  return h(
    "section.card",
    { "data-device": run.device },
    h("div", {}, h("strong", {}, run.device), run.options.length > 0 && ` (${run.options.join(", ")})`, h("div.quiet", {}, run.description)),
    run.agreement ? verdict(run.agreement, view) : h("div"),
    facts(Object.entries(run.times).map(([name, seconds]) => [name, seconds != null && duration(seconds)])),
    h("div.outputs", {}, notes.map((note) => h("p.quiet", {}, note)), run.printed && h("pre.printed", {}, run.printed), run.outputs.map(output)),
  );
}

export class ResultsView extends View {
  static follows = "_runs _versions _drafts device optimize";

  constructor(store, pane) {
    super(store, pane);
    this.device = menu("Device", (name) => store.set("device", name));
    this.level = menu("Optimisation", (level) => store.set("optimize", level === "fast"));
    this.rival = menu("Compare with", (name) => (store.rival = name));
    this.cards = h("div.cards");
    this.note = h("div.note", { "aria-live": "polite" });
    this.refusal = h("p.refusal.error", { role: "alert" });
    this.start = button("Compile and run", () => run(store), { class: "primary" });
    const controls = h(
      "div.controls",
      {},
      field("Device", this.device),
      field("Beside", this.rival),
      h("div.row", {}, field("Level", this.level), this.start),
    );
    this.body = h("div.column", {}, h("div.form", {}, store.isLive && controls, this.refusal, this.cards), this.note);
  }

  request() {
    return this.store.isLive ? ["devices"] : null;
  }

  show(content) {
    const { store } = this;
    const devices = (content?.devices ?? []).map(({ name, description }) => [name, `${name}: ${description}`]);
    const others = devices.filter(([name]) => name !== store.get("device"));
    const { runs = [], comparison, stamp } = store.isCurrent(store.get("_runs")) ? store.get("_runs") : {};
    const memory = store.kept("results", { hasRun: false, timing: null });
    // A run from Python chooses its own second device.
    if (runs.length > 1 && memory.timing !== stamp.timing) [store.rival, memory.timing] = [runs[1].device, stamp.timing];
    if (store.rival === store.get("device")) store.rival = "";
    offer(this.device, devices, store.get("device"));
    offer(this.rival, [["", "No other device"], ...others], store.rival ?? "");
    offer(this.level, LEVELS, store.get("optimize") ? "fast" : "plain");
    const { refusal } = store.overview;
    fill(this.refusal, refusal).hidden = !refusal;
    this.start.disabled = Boolean(refusal);
    fill(this.cards, runs.map((each) => runCard(each, this)));
    memory.hasRun ||= runs.length > 0 || store.versions.data !== "0";
    const idle = memory.hasRun ? "Nothing has run since the last change to the IR, device, inputs or model." : "Nothing has run yet.";
    const empty = store.isLive ? idle : "Nothing had run when this page was saved.";
    fill(this.note, comparison && verdict(comparison, this), !runs.length && !refusal && empty);
  }
}

export function run(store) {
  store.set("_problem", null);
  store.act("Choose", store.get("device"), store.get("optimize"), store.get("_drafts"), store.get("function"), store.get("disable"));
  return store.act("RunOn", [store.get("device"), store.rival].filter(Boolean));
}
