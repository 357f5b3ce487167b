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
    this.attempts = 0;
    store.watchVersions(() => this.tried && !store.isCurrent(this.tried) && this.forgetOutcome(), this.signal);
    store.watch("_drafts", () => this.showDraft(), this.signal);
  }

  request() {
    return ["editable", this.pane.stage];
  }

  /** The edit of the text on show. Edits of other stages, devices and traces are kept too. */
  get draft() {
    return this.store.get("_drafts").find(({ basis }) => basis === this.basis);
  }

  keepDraft() {
    const { store, basis, stage } = this;
    const text = this.editor.value === this.original ? null : this.editor.value;
    const pipeline = this.pipeline.value;
    const others = store.get("_drafts").filter((draft) => draft.basis !== basis);
    const isSame = text === (this.draft?.text ?? null) && pipeline === (this.draft?.pipeline ?? "");
    const draft = { id: isSame ? this.draft?.id : Math.random().toString(36).slice(2), basis, stage, text, pipeline };
    store.set("_drafts", text === null && !pipeline.trim() ? others : [...others, draft]);
    if (!isSame) this.forgetOutcome();
  }

  /** An edit of this stage from an earlier trace, or for another device or level, is offered. */
  earlierEdit() {
    const earlier = !this.draft && this.store.get("_drafts").findLast(({ stage }) => stage === this.stage);
    const restore = () => {
      this.editor.value = earlier.text ?? this.original;
      this.pipeline.value = earlier.pipeline;
      this.keepDraft();
    };
    return earlier && h("p", {}, "Your last edit was of another trace, device or level. ", button("Bring it here", restore, { class: "link" }));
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
    fill(this.note, this.earlierEdit(), heading, errors.map(({ message }) => h("pre.error", { role: "alert" }, message)));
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
    const [attempt, epoch] = [++this.attempts, this.store.epoch];
    fill(this.note, "Working…");
    try {
      const tried = { change, ...(await this.store.ask("TryEdit", ...change, runs)) };
      if (attempt !== this.attempts || !tried.steps) return; // mended text is shown anew
      if (!this.store.isCurrent(tried) && epoch !== this.store.epoch) {
        return fill(this.note, "The model or the settings changed meanwhile. Try it again.");
      }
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
    this.listing.close();
  }
}
