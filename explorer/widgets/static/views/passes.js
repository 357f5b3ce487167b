// The passes that made a stage, one diff at a time.

import { button, copyButton, fill, h, keys, menu, offer, press } from "../dom.js";
import { shortKernelName, signed } from "../format.js";
import { Listing } from "../code/listing.js";
import { Comparison } from "./comparison.js";
import { View } from "./view.js";

const DIFF_KINDS = { "+": "added", "-": "removed", "@": "heading" };

/** A unified diff as a listing's content. The sign moves to the gutter, out of the code's way. */
export function diffContent(diff) {
  const raw = diff.split("\n").filter(Boolean);
  const kinds = raw.map((line) => DIFF_KINDS[line[0]]);
  let next = 1;
  const numbers = raw.map((line, index) => {
    if (kinds[index] === "heading") next = Number(line.match(/\+(\d+)/)?.[1] ?? next);
    return kinds[index] === "heading" || kinds[index] === "removed" ? 0 : next++;
  });
  const lines = raw.map((line, index) => (kinds[index] === "heading" ? line : line.slice(1)));
  const twins = {};
  for (const change of raw.map((line) => line[0]).join("").matchAll(/(-+)(\++)/g)) {
    const count = change[1].length === change[2].length ? change[1].length : 0;
    for (let at = change.index; at < change.index + count; at++) [twins[at], twins[at + count]] = [at + count, at];
  }
  return { lines, kinds, numbers, twins, language: "mlir" };
}

export class PassesView extends View {
  static isStaged = true;

  index = 0; kernel = ""; passes = []; title;

  constructor(store, pane) {
    super(store, pane);
    this.listing = new Listing("Diff of the pass. Left and right arrows step through the passes.");
    this.chooser = menu("Pass", (index) => this.goTo(Number(index)));
    this.chooser.classList.add("grow");
    this.scopes = menu("Passes over", (kernel) => ((this.kernel = kernel), pane.refresh()));
    this.note = h("div.note", { "aria-live": "polite" });
    this.tools = [this.listing.search.element, store.isLive && this.scopes, copyButton(() => this.passes[this.index]?.diff)];
    this.comparison = new Comparison();
    this.graphs = press(button("Graphs", () => this.toggleGraphs()), false);
    const stepper = h(
      "div.row.bar",
      {},
      button("←", () => this.goTo(this.index - 1), { "aria-label": "Previous pass" }),
      this.chooser,
      button("→", () => this.goTo(this.index + 1), { "aria-label": "Next pass" }),
      store.isLive && this.graphs,
    );
    const onkeydown = keys({ ArrowLeft: () => this.goTo(this.index - 1), ArrowRight: () => this.goTo(this.index + 1) });
    this.body = h("div.column", { onkeydown }, stepper, this.listing.element, this.comparison.element, this.note);
  }

  toggleGraphs() {
    const showsGraphs = this.comparison.element.hidden;
    this.comparison.element.hidden = !showsGraphs;
    this.listing.element.hidden = showsGraphs;
    press(this.graphs, showsGraphs);
    this.goTo(this.index);
  }

  prepare() {
    const basis = `${this.pane.stage} ${this.store.overview.bases}`; // another compile has other kernels
    if (this.basis !== basis) this.kernel = "";
    this.basis = basis;
    this.scopes.hidden ||= !this.kernel;
  }

  request() {
    return ["passes", this.pane.stage, this.kernel];
  }

  show({ passes, kernels, title }) {
    if (passes !== this.passes) this.index = 0;
    Object.assign(this, { passes, title });
    offer(this.scopes, kernels.map(([name, title]) => [name, shortKernelName(title)]), this.kernel).hidden = kernels.length < 2;
    this.goTo(this.index);
  }

  goTo(index) {
    this.index = Math.max(0, Math.min(this.passes.length - 1, index));
    const titles = this.passes.map(({ name, miss }, i) => [i, `${i + 1}/${this.passes.length} ${name}${miss ? " (no match)" : ""}`]);
    offer(this.chooser, titles, this.index);
    const pass = this.passes[this.index];
    const diff = diffContent(pass?.diff ?? "");
    this.listing.show(diff);
    if (pass?.diff) this.listing.reveal(diff.kinds.findIndex((kind) => kind && kind !== "heading"));
    if (!this.comparison.element.hidden) {
      this.comparison.show(pass?.name, this.store.ask("DrawPass", this.pane.theme, this.pane.stage, this.kernel, this.index));
    }
    const [before, after] = pass?.ops ?? [];
    if (!pass) return fill(this.note, `No pass changes the IR on the way to ${this.pane.stage}. Choose a later stage.`);
    if (pass.miss) return fill(this.note, h("div.miss", {}, pass.miss));
    fill(this.note, h("strong", {}, `${after === before ? "±0" : signed(after - before)} ops`), ` (${before} → ${after}) · ${this.title}`);
  }

  close() {
    this.listing.close();
  }
}
