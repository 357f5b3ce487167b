// A simulated kernel: which workgroup or thread touched which elements, and what went wrong.

import { button, clamp, download, facts, field, fill, h, menu, offer } from "../dom.js";
import { View } from "./view.js";

const FIGURE_EM = 14; // the figure's text, in its own units

export class ThreadsView extends View {
  static isThemed = true;

  constructor(store, pane) {
    super(store, pane);
    this.choice = { call: 0, workgroup: null, thread: null };
    this.calls = menu("Kernel", (call) => this.pick({ call: Number(call), workgroup: null, thread: null }));
    this.boxes = { workgroup: this.numberBox("workgroup"), thread: this.numberBox("thread") };
    this.all = button("Back", () => this.pick(this.choice.thread === null ? { workgroup: null } : { thread: null }));
    const save = button("SVG", () => download(`${this.content.name}.svg`, this.content.svg, "image/svg+xml"), { class: "minor" });
    this.tools = [this.calls, save];
    this.picture = h("div.accesses", { onclick: (event) => this.clicked(event.target) });
    this.findings = h("div.findings", { "aria-live": "polite" });
    this.hint = h("span.hint");
    this.ids = { workgroup: h("span.ids"), thread: h("span.ids") };
    const fields = [field("Workgroup", this.boxes.workgroup), this.ids.workgroup, field("Thread", this.boxes.thread), this.ids.thread];
    const picker = h("div.row.picker", {}, fields, this.all, this.hint);
    this.body = h("div.column.threads", {}, picker, this.picture, this.findings);
  }

  numberBox(name) {
    const oninput = ({ target }) => {
      const number = target.value === "" ? null : clamp(Math.round(target.valueAsNumber), 0, Number(target.max));
      this.pick(name === "workgroup" && number === null ? { workgroup: null, thread: null } : { [name]: number });
    };
    return h("input", { type: "number", min: 0, placeholder: "all", oninput });
  }

  clicked(element) {
    const { workgroup, thread } = element.closest(".cells")?.dataset ?? {};
    if (workgroup) this.pick({ workgroup: Number(workgroup) });
    else if (thread) this.pick({ thread: Number(thread) });
  }

  pick(changes) {
    Object.assign(this.choice, changes);
    this.pane.refresh();
  }

  /** The figure is laid out for the pane, in steps so that a small change finds it cached. */
  request() {
    const { call, workgroup, thread } = this.choice;
    const scale = FIGURE_EM / (parseFloat(getComputedStyle(this.body).fontSize) || FIGURE_EM);
    const units = (pixels) => Math.floor((pixels * scale) / 40) * 40;
    const size = [units(this.body.clientWidth) || 800, units(0.75 * this.body.clientHeight) || 320];
    return ["threads", call, workgroup, thread, this.pane.theme, ...size];
  }

  show(content) {
    const { calls, call, workgroup, thread, workgroups, threads } = (this.content = content);
    this.choice = { call, workgroup, thread };
    offer(this.calls, calls.map((name, n) => [n, name]), call).hidden = calls.length < 2;
    Object.assign(this.boxes.workgroup, { max: workgroups - 1, value: workgroup ?? "" });
    Object.assign(this.boxes.thread, { max: threads - 1, value: thread ?? "" });
    for (const [name, label] of Object.entries(this.ids)) label.textContent = content.ids[name];
    this.all.disabled = thread === null && (workgroup === null || workgroups === 1);
    fill(this.hint, `Click a cell to pick its ${workgroup === null ? "workgroup" : "thread"}.`);
    const svg = document.adoptNode(new DOMParser().parseFromString(content.svg, "image/svg+xml").documentElement);
    svg.style.maxWidth = `${(1.3 * content.width) / FIGURE_EM}em`;
    fill(this.picture, svg);
    const goTo = ([name, own, number]) => button(`Show ${name}`, () => this.pick({ workgroup: own, thread: number }));
    fill(
      this.findings,
      h(content.isOk ? "p" : "p.error", {}, h("b", {}, content.summary)),
      content.isMadeUp && h("p.warning", {}, "⚠ The inputs are made up. Give your own to explore()."),
      content.problems.map(({ text, threads: named }) => [h("div.row", {}, named.map(goTo)), h("pre", {}, text)]),
      facts(content.counts.map(([name, count]) => [name, count && count.toLocaleString("en")])),
      content.notes.map((text) => h("pre", {}, text)),
    );
  }
}
