// A table whose rows take part in the selection.

import { fill, h, keys, scrollTo } from "./dom.js";

export class Table {
  /** A column is [heading, cell(item), class]. `onPick(item)` follows a click or an arrow key. */
  constructor(label, onPick) {
    this.onPick = onPick;
    this.items = [];
    this.head = h("thead");
    this.rows = h("tbody");
    this.element = h(
      "div.table",
      {
        tabindex: 0,
        role: "group",
        "aria-label": label,
        onkeydown: keys({
          ArrowDown: () => this.pick(this.cursor + 1),
          ArrowUp: () => this.pick(this.cursor - 1),
          Home: () => this.pick(0),
          End: () => this.pick(this.items.length - 1),
        }),
      },
      h("table", {}, this.head, this.rows),
    );
  }

  get cursor() {
    return [...this.rows.children].findIndex((row) => row.classList.contains("cursor"));
  }

  show(columns, items) {
    this.items = items;
    fill(this.head, h("tr", {}, columns.map(([heading, , style]) => h("th", { class: style }, heading))));
    const cells = (item) => columns.map(([, cell, style]) => h("td", { class: style }, cell(item)));
    fill(this.rows, items.map((item, index) => h("tr", { onclick: () => this.pick(index) }, cells(item))));
  }

  pick(index) {
    if (!this.items[index]) return;
    this.setCursor(index);
    this.onPick(this.items[index]);
  }

  setCursor(index) {
    this.rows.children[this.cursor]?.classList.remove("cursor");
    this.rows.children[index].classList.add("cursor");
    scrollTo(this.element, this.rows.children[index]);
  }

  mark(isSelected, reveal) {
    this.items.forEach((item, index) => this.rows.children[index].classList.toggle("selected", isSelected(item)));
    const first = this.rows.querySelector(".selected");
    if (reveal && first) scrollTo(this.element, first);
  }
}

/** A main line with a quieter one under it. */
export function twoLines(main, second) {
  return [h("div.main", {}, main), second && h("div.quiet", {}, second)];
}
