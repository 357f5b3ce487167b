// Edit a stage's IR or apply passes to it, see the diff, and run what comes out.

import { button, copyButton, fill, h, menu, offer, press, selectLine } from "../dom.js";
import { few, plural, signed } from "../format.js";
import { Listing } from "../code/listing.js";
import { Comparison } from "./comparison.js";
import { diffContent } from "./passes.js";
import { runCard } from "./results.js";
import { View } from "./view.js";

const TABS = { text: "Text", diff: "Diff", outcome: "After", graph: "Graph", run: "Result" };

function describeCounts(counts) {
  const largestFirst = Object.entries(counts).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
  return few(largestFirst.map(([name, change]) => `${signed(change)} ${name}`), 6);
}

export class EditView extends View {
  static isStaged = true;

  original; basis; stage; // the text as it was given, and what it is the text of

  constructor(store, pane) {
    super(store, pane);
    const onkeydown = (event) => {
      if (event.key !== "Enter" || !(event.target === this.pipeline || event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.attempt(false);
    };
    const plain = { spellcheck: "false", autocapitalize: "off", onkeydown, oninput: () => this.keepDraft() };
    this.editor = h("textarea.editor", { ...plain, wrap: "off", "aria-label": "IR to edit" });
    this.pipeline = h("input.grow.mono", { ...plain, placeholder: "Passes: canonicalize, cse", "aria-label": "Pass pipeline" });
    this.listing = new Listing("Outcome of the edit");
    this.comparison = new Comparison();
    this.steps = menu("Step to draw", (step) => this.draw(Number(step)));
    this.steps.classList.add("step");
    this.card = h("div.form");
    this.note = h("div.note", { "aria-live": "polite" });
    this.tabs = Object.entries(TABS).map(([name, title]) => button(title, () => this.open(name), { name }));
    this.tools = [h("span.joined", {}, this.tabs), copyButton(() => (this.tab === "text" ? this.editor.value : this.tried.text))];
    const controls = h(
      "div.row.bar",
      {},
      this.pipeline,
      button("Apply", () => this.attempt(false)),
      button("Run", () => this.attempt(true), { class: "primary" }),
      button("Reset", () => this.reset()),
    );
    this.body = h("div.column", {}, controls, this.editor, this.listing.element, this.steps, this.comparison.element, this.card, this.note);
    this.endings = new AbortController();
    this.attempts = 0;
    store.watch("device optimize _changes", () => this.forgetOutcome(), this.endings.signal);
    store.watch("_drafts", () => this.showDraft(), this.endings.signal);
  }

  request() {
    return ["editable", this.pane.stage];
  }

  /** An edit outlives a look at another view, stage or device, but not a new trace. */
  get draft() {
    return this.store.get("_drafts").find(({ basis }) => basis === this.basis);
  }

  keepDraft() {
    const { store, basis, stage } = this;
    const text = this.editor.value === this.original ? null : this.editor.value;
    const pipeline = this.pipeline.value;
    const others = store.get("_drafts").filter((draft) => draft.basis !== basis);
    const before = JSON.stringify(store.draft);
    store.set("_drafts", text === null && !pipeline.trim() ? others : [...others, { basis, stage, text, pipeline }]);
    if (JSON.stringify(store.draft) === before) return;
    store.set("_runs", {}); // without waiting for a kernel that may be busy
    this.forgetOutcome();
  }

  /** It may have been typed in another pane. */
  showDraft() {
    if (!this.basis) return;
    const [text, pipeline] = [this.draft?.text ?? this.original, this.draft?.pipeline ?? ""];
    if (text === this.editor.value && pipeline.trim() === this.pipeline.value.trim()) return;
    this.editor.value = text;
    this.pipeline.value = pipeline;
    this.forgetOutcome();
  }

  forgetOutcome() {
    this.attempts++;
    this.tried = null;
    fill(this.card);
    fill(this.note);
    this.open("text");
  }

  show({ text, basis }) {
    if (text === this.original && basis === this.basis) return;
    Object.assign(this, { original: text, basis, stage: this.pane.stage });
    this.showDraft();
    this.forgetOutcome();
    if (this.draft) this.keepDraft(); // what is on show is what runs
    const { errors, views } = this.store.overview;
    const isOpen = views.includes("graph");
    const heading = isOpen && errors.length > 0 && `${plural(errors.length, "part")} of the file did not open.`;
    fill(this.note, heading, errors.map(({ message }) => h("pre.error", { role: "alert" }, message)));
    if (!isOpen && errors[0]?.line) this.pointAt(errors[0].line, false);
  }

  reset() {
    this.editor.value = this.original;
    this.pipeline.value = "";
    this.keepDraft();
    this.forgetOutcome();
  }

  open(tab) {
    this.tab = tab;
    for (const each of this.tabs) {
      press(each, each.name === tab).disabled = each.name !== "text" && !(each.name === "run" ? this.tried?.run : this.tried);
    }
    this.editor.hidden = tab !== "text";
    this.card.hidden = tab !== "run";
    this.comparison.element.hidden = tab !== "graph";
    this.steps.hidden = tab !== "graph" || this.tried.steps.length < 2;
    this.listing.element.hidden = tab !== "diff" && tab !== "outcome";
    if (tab === "graph") this.draw(0);
    if (tab === "diff") this.listing.show(diffContent(this.tried.diff));
    if (tab === "outcome") this.listing.show({ lines: this.tried.text.split("\n"), language: "mlir" });
  }

  draw(step) {
    const { steps, change } = this.tried;
    offer(this.steps, steps.map((name, index) => [index, `${index + 1}/${steps.length} ${name}`]), step);
    this.comparison.show(steps[step], this.store.ask("DrawEdit", this.pane.theme, ...change, step));
  }

  async attempt(runs) {
    const { stage } = this;
    const edited = this.editor.value === this.original ? null : this.editor.value;
    const change = [stage, edited, this.pipeline.value];
    const attempt = ++this.attempts;
    fill(this.note, "Working…");
    try {
      const tried = { change, ...(await this.store.ask("TryEdit", ...change, runs)) };
      if (attempt !== this.attempts || !tried.steps) return; // mended text is shown anew
      this.tried = tried;
      fill(this.card, tried.run && runCard(tried.run, this));
      fill(this.note, tried.diff ? describeCounts(tried.counts) || "The op counts are unchanged." : "Nothing changed.");
      this.open(runs ? "run" : this.tab === "graph" ? "graph" : "diff");
    } catch (error) {
      if (attempt !== this.attempts) return;
      fill(this.note, h("pre.error", { role: "alert" }, error.message));
      if (error.line && edited !== null) this.pointAt(error.line);
    }
  }

  pointAt(number, takesFocus = true) {
    this.open("text");
    if (takesFocus) this.editor.focus({ preventScroll: true });
    selectLine(this.editor, number);
  }

  close() {
    this.endings.abort();
    this.listing.close();
  }
}
