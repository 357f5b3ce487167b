// The graph's inputs, which are renamed in place.

import { fill, h, searchBox } from "../dom.js";
import { amount, plural } from "../format.js";
import { Table, twoLines } from "../table.js";
import { View } from "./view.js";

export class ParametersView extends View {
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
    this.body = h("div.column", {}, this.table.element, this.note);
  }

  request() {
    return this.store.isLive ? ["statistics"] : null;
  }

  /** A rename leaves the rows as they are, so the field that has the focus keeps it. */
  show(content) {
    const { trace, parameters } = this.store.overview;
    if (trace === this.trace) {
      for (const [row, item] of this.table.items.entries()) {
        const input = this.table.rows.children[row].querySelector("input");
        if (input.value === item.name) input.value = parameters[item.index].name;
        item.name = parameters[item.index].name;
      }
    } else {
      this.trace = trace;
      this.statistics = content?.statistics;
      this.list();
    }
    const weights = parameters.filter(({ isWeight }) => isWeight);
    const total = weights.reduce((sum, { size }) => sum + (size ?? 0), 0);
    const hint = this.store.isLive ? " Edit a name to rename it." : "";
    fill(this.note, `${plural(weights.length, "weight")} with ${amount(total)} values.${hint}`);
  }

  list() {
    const all = this.store.overview.parameters.map((parameter, index) => ({ ...parameter, index }));
    const values = ({ index }) => twoLines(...this.statistics[index]);
    const columns = [
      ["Name and type", (x) => twoLines(this.nameField(x), `${x.type}${x.isWeight ? "" : " · input"}`), "wide"],
      ...(this.statistics ? [["Mean ± sd, range", values, "number extra"]] : []),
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
