// The steps of the lazy device or of torch.compile: which hit the cache, which compiled, and why.

import { button, fill, h, menu, offer, press } from "../dom.js";
import { duration, plural } from "../format.js";
import { Table, twoLines } from "../table.js";
import { View } from "./view.js";

const OUTCOMES = { compiled: "● Compiled", "cache hit": "○ Cache hit", host: "◇ Ran on the host" };

export class StepsView extends View {
  static follows = "_history";

  constructor(store, pane) {
    super(store, pane);
    this.table = new Table("Steps", (row) => store.act("OpenStep", row.kept.at(-1) ?? row.last));
    this.numbers = menu("Step", (number) => store.act("OpenStep", Number(number)));
    this.note = h("div.note", { "aria-live": "off" });
    this.latest = button("Follow the latest", () => store.act("OpenStep", null));
    this.tools = store.isLive ? [this.numbers, this.latest] : [];
    this.body = h("div.column", {}, this.table.element, this.note);
  }

  /** The cache hits on one graph share a row. A click opens its last step, and the menu any other. */
  show() {
    const { rows, counts, shown, shownRow, isFollowing } = this.store.get("_history");
    const box = this.table.element;
    const wasAtEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
    const range = ({ first, last, count }) => {
      if (first === last) return String(first);
      if (count === last - first + 1) return `${first}–${last}`;
      return count === 2 ? `${first}, ${last}` : `${first}, … ${last}`; // other graphs ran in between
    };
    const headline = ({ outcome, count, ops }) => [
      h(outcome === "compiled" ? "strong" : "span", {}, OUTCOMES[outcome], count > 1 && ` ×${count}`),
      ` · ${plural(ops, "op")}`,
    ];
    this.table.show(
      [
        ["Step", range, "number"],
        ["What happened", (row) => [h("div", {}, headline(row)), twoLines(row.reason, [row.cause, row.code].filter(Boolean).join(": "))], "wide"],
        ["Time", ({ seconds }) => duration(seconds), "number"],
      ],
      rows,
    );
    this.table.mark(({ first }) => first === shownRow);
    box.querySelector(".selected")?.classList.add("cursor");
    if (wasAtEnd && isFollowing) box.scrollTop = box.scrollHeight;
    const kept = rows.find(({ first }) => first === shownRow)?.kept ?? [];
    const numbers = [...new Set([...kept, shown])].sort((a, b) => a - b);
    offer(this.numbers, numbers.map((number) => [number, `Step ${number}`]), shown).hidden = !shown;
    press(this.latest, isFollowing);
    const steps = Object.values(counts).reduce((a, b) => a + b);
    const summary = `${plural(steps, "step")}: ${plural(counts.compiled, "compile")}, ${plural(counts["cache hit"], "cache hit")}.`;
    fill(this.note, steps ? summary : this.store.overview.excuse);
  }
}
