// The graph's inputs, which are renamed in place.

import { fill, h, searchBox } from "../dom.js";
import { amount, few, plural } from "../format.js";
import { retraceButton } from "../status.js";
import { Subscription } from "../subscription.js";
import { Table, twoLines } from "../table.js";
import { View } from "./view.js";

export class ParametersView extends View {
  trace;

  constructor(store, pane) {
    super(store, pane);
    this.query = "";
    this.table = new Table("Parameters", ({ index }) => store.selectInputs([index], this));
    this.table.element.addEventListener("keydown", (event) => {
      if (event.target !== this.table.element || !["Enter", "F2"].includes(event.key)) return;
      event.preventDefault();
      this.table.element.querySelector(".cursor input")?.select();
    });
    this.note = h("div.note", { "aria-live": "polite" });
    this.tools = [searchBox((query) => ((this.query = query), this.list())).element];
    this.changes = h("div.note");
    this.body = h("div.column", {}, this.table.element, this.changes, this.note);
    const handlers = {
      wait: () => this.showStatistics(),
      show: (content) => this.showStatistics(content),
      fail: (error) => fill(this.changes, `No statistics: ${error.message}`),
    };
    this.summaries = new Subscription(store, handlers, this.signal);
  }

  /** A rename leaves the rows as they are, so the field that has the focus keeps it. */
  show() {
    const { isLive, overview: { trace, parameters } } = this.store;
    if (trace === this.trace) {
      for (const [row, item] of this.table.items.entries()) {
        const input = this.table.rows.children[row].querySelector("input");
        if (input.value === item.name) input.value = parameters[item.index].name;
        item.name = parameters[item.index].name;
      }
    } else {
      Object.assign(this, { trace, statistics: null });
      this.list();
    }
    const weights = parameters.filter(({ isWeight }) => isWeight);
    const total = weights.reduce((sum, { size }) => sum + (size ?? 0), 0);
    fill(this.note, `${plural(weights.length, "weight")} with ${amount(total)} values.`, isLive && " Edit a name to rename it.");
    if (isLive) this.summaries.load(["statistics"]);
  }

  showStatistics({ statistics = null, changes = [] } = {}) {
    this.statistics = statistics;
    for (const [row, cell] of this.table.rows.querySelectorAll("td.number").entries()) fill(cell, this.summaryOf(this.table.items[row]));
    const warning = h("span.warning", {}, `⚠ These are the weights as traced. The model now differs in ${few(changes)}. `);
    fill(this.changes, changes.length > 0 && [warning, retraceButton(this.store)]);
  }

  summaryOf({ index }) {
    return twoLines(...(this.statistics?.[index] ?? ["…"]));
  }

  list() {
    const all = this.store.overview.parameters.map((parameter, index) => ({ ...parameter, index }));
    const columns = [
      ["Name and type", (x) => twoLines(this.nameField(x), `${x.type}${x.isWeight ? "" : " · input"}`), "wide"],
      ...(this.store.isLive ? [["Mean ± sd, range", (x) => this.summaryOf(x), "number extra"]] : []),
    ];
    this.table.show(columns, all.filter(({ name }) => name.toLowerCase().includes(this.query)));
    this.mark(false);
  }

  nameField(parameter) {
    const input = h("input.name", {
      value: parameter.name,
      tabindex: -1,
      readonly: !this.store.isLive,
      spellcheck: "false",
      "aria-label": `Name of input ${parameter.index}`,
      onchange: () => this.rename(parameter, input),
      onkeydown: (event) => {
        if (event.key === "Escape") input.value = parameter.name;
        if (!["Escape", "Enter"].includes(event.key) || event.isComposing) return;
        event.stopPropagation();
        this.table.element.focus({ preventScroll: true });
      },
    });
    return input;
  }

  async rename(parameter, input) {
    try {
      await this.store.ask("Rename", parameter.index, input.value);
    } catch (error) {
      input.value = parameter.name;
      fill(this.note, h("span.error", { role: "alert" }, error.message));
    }
  }

  mark(reveal) {
    const { inputs } = this.store.selection;
    this.table.mark((item) => (inputs.size ? inputs.has(item.index) : this.store.touches(item)), reveal);
  }
}
