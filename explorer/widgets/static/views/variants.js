// Every variant that was tried, and the code of any two side by side under one selection.

import { button, copyButton, fill, h, menu, offer, press } from "../dom.js";
import { duration } from "../format.js";
import { retraceButton } from "../status.js";
import { Table, twoLines } from "../table.js";
import { IrView } from "./text.js";
import { View } from "./view.js";

const QUIET_VERDICTS = { "not run": "not run", "out of date": "out of date", stale: "not checked" };

export function verdictOf({ verdict, seconds }) {
  if (verdict === "verified") return h("strong.good", {}, `✓ ${duration(seconds)}`);
  if (verdict === "NaN") return h("strong.warning", {}, `⚠ ${duration(seconds)}, NaN as in eager`);
  return verdict in QUIET_VERDICTS ? h("span.quiet", {}, QUIET_VERDICTS[verdict]) : h("span.error", {}, `✗ ${verdict}`);
}

/** A variant that could not be checked is not at fault. */
export function whyNotChecked({ verdict }, store) {
  return verdict === "stale" && h("p", {}, "The model has changed since it was traced. ", retraceButton(store));
}

export const recipeOf = ({ recipe }, store) => `${store.get("_name")}.${recipe}`;

function stepsOf(schedule) {
  return schedule.includes("transform.") ? "A transform script" : schedule.replace(/\s*\n\s*/g, "").replaceAll(").", ")\u200b.");
}

export class VariantsView extends View {
  static follows = "_variants";
  static isStaged = true;

  constructor(store, pane) {
    super(store, pane);
    this.memory = store.kept("variants", { isCompared: false, numbers: [] });
    this.table = new Table("Variants", (variant) => this.describe(variant));
    this.comparing = button("Side by side", () => this.compare(!this.memory.isCompared));
    this.sides = [0, 1].map((side) => {
      const chooser = menu(`Variant ${side + 1}`, (number) => this.choose(side, Number(number)));
      return { chooser, code: new IrView(store, pane, `Code of variant ${side + 1}`) };
    });
    this.pair = h("div.pair", {}, this.sides.map(({ chooser, code }) => h("div.column", {}, chooser, code.listing.element)));
    this.note = h("div.note", { "aria-live": "polite" });
    this.tools = [this.comparing];
    this.body = h("div.column", {}, this.table.element, this.pair, this.note);
  }

  show() {
    const variants = this.store.get("_variants");
    if (variants.at(-1)?.number !== this.memory.latest) this.memory.numbers = variants.slice(-2).map(({ number }) => number);
    this.memory.latest = variants.at(-1)?.number;
    this.variants = variants;
    const how = ({ typed: [target, flags, schedule], options }) => twoLines([target, ...options, flags].filter(Boolean).join(", "), stepsOf(schedule));
    this.table.show([["#", ({ number }) => number, "number"], ["Variant", how, "wide"], ["Time", verdictOf, "number"]], variants);
    this.table.mark(({ isShown }) => isShown);
    this.comparing.disabled = variants.length < 2;
    this.compare(this.memory.isCompared && variants.length > 1);
  }

  describe(variant) {
    const { store } = this;
    const [use, recipe] = [button("Show it in every view", () => store.act("ShowVariant", variant.number)), recipeOf(variant, store)];
    fill(this.note, whyNotChecked(variant, store), h("div.row", {}, use, copyButton(() => recipe, "Copy as Python")), h("code.recipe", {}, recipe));
  }

  choose(side, number) {
    this.memory.numbers[side] = number;
    this.compare(true);
  }

  async compare(isCompared) {
    const { store, memory } = this;
    memory.isCompared = isCompared;
    press(this.comparing, isCompared);
    [this.pair.hidden, this.table.element.hidden] = [!isCompared, isCompared];
    fill(this.note, !this.variants.length && "Each variant that you try under Steer is listed here.");
    if (!isCompared) return;
    const turn = (this.turn = {});
    const labels = this.variants.map(({ number, typed, seconds }) => [number, `${number}: ${typed[0]}${seconds ? `, ${duration(seconds)}` : ""}`]);
    try {
      const shown = [];
      for (const [side, { chooser, code }] of this.sides.entries()) {
        offer(chooser, labels, memory.numbers[side]);
        const content = await store.document(["variant", memory.numbers[side], this.pane.stage]);
        shown.push(content.stage);
        if (turn !== this.turn) return;
        code.show(content);
        code.mark(true);
      }
      const { notes } = await store.document(["difference", ...memory.numbers]);
      if (turn === this.turn) fill(this.note, h("p", {}, `At ${[...new Set(shown)].join(" and ")}. `, notes.join(". ")));
    } catch (error) {
      if (turn === this.turn) fill(this.note, h("pre.error", { role: "alert" }, error.message));
    }
  }

  mark(reveal) {
    for (const { code } of this.sides) if (code.content) code.mark(reveal && this.store.origin !== code);
  }

  close() {
    this.turn = null;
    for (const { code } of this.sides) code.close();
  }
}
