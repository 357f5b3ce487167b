// Python source, IR and the debug string: text whose lines are linked to ops.

import { button, copyButton, fill, h } from "../dom.js";
import { few, plural } from "../format.js";
import { explain } from "../code/glossary.js";
import { Listing } from "../code/listing.js";
import { tokenize } from "../code/syntax.js";
import { definitionAndUses } from "../code/def_use.js";
import { View } from "./view.js";

const USES_LISTED = 8;
const LONGEST_PREAMBLE = 16;

class TextView extends View {
  constructor(store, pane, label) {
    super(store, pane);
    this.listing = new Listing(label, (index, value) => this.pick(index, value));
    this.note = h("div.note", { "aria-live": "polite" });
    const copy = copyButton(() => this.content.lines.join("\n"));
    this.tools = [this.listing.search.element, this.listing.wrapButton, copy];
    this.body = h("div.column", {}, this.listing.element, this.note);
  }

  /** `content.links` maps a line's index to the handles and inputs behind it. */
  show(content) {
    this.content = content;
    this.listing.show(content);
    this.describe();
  }

  describe() {
    fill(this.note);
  }

  nameOf(index) {
    return `line ${index + 1}`;
  }

  pick(index, _valueName) {
    const link = this.content.links[index];
    if (link?.inputs && !link.handles) this.store.selectInputs(link.inputs, this);
    else this.store.select(this.nameOf(index), link, this);
  }

  /** @returns {"selected" | "related" | false} */
  strengthOf(link) {
    return this.store.touches(link) ? "selected" : false;
  }

  mark(reveal) {
    const marks = new Map();
    if (this.store.selection.label) {
      for (const [index, link] of Object.entries(this.content.links)) {
        const strength = this.strengthOf(link);
        if (strength) marks.set(Number(index), strength);
      }
    }
    this.listing.mark(marks);
    if (!reveal) return;
    this.listing.cursor = -1;
    this.describe();
    const best = this.bestOf([...marks.keys()].filter((index) => marks.get(index) === "selected"));
    if (best !== undefined) this.listing.reveal(best);
  }

  /** A selected parameter's declaration; else the first line that does real work, and for the
   * selected ops alone if there is one. */
  bestOf(selected) {
    const { lines, links } = this.content;
    const isChore = (index) => /\.(?:constant|empty|fill)\b/.test(lines[index]) || !links[index].handles?.length;
    const declares = (index) => links[index].inputs?.some((x) => this.store.selection.inputs.has(x));
    const working = selected.filter((index) => !isChore(index));
    return selected.find(declares) ?? working.find((index) => this.store.covers(links[index])) ?? working[0] ?? selected[0];
  }

  close() {
    this.listing.close();
  }
}

export class SourceView extends TextView {
  constructor(store, pane) {
    super(store, pane, "Python source");
  }

  request() {
    return ["source"];
  }

  show(content) {
    super.show(content);
    this.listing.reveal(content.start);
  }

  nameOf(index) {
    return this.content.links[index]?.place;
  }

  /** A line that only calls the selected code, and does other things too, is marked faintly. */
  strengthOf(link) {
    if (!this.store.touches(link)) return false;
    const isMaker = this.store.touches({ handles: link.own });
    return isMaker || link.place === this.store.selection.label ? "selected" : "related";
  }

  bestOf(selected) {
    return selected.find((index) => this.content.links[index].place === this.store.selection.label) ?? selected[0];
  }
}

export class IrView extends TextView {
  static isStaged = true;

  constructor(store, pane, label = "IR") {
    super(store, pane, label);
    this.listing.scroller.addEventListener("keydown", (event) => {
      const direction = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
      if (direction && this.listing.cursor >= 0) this.nextValue(direction, event);
    });
  }

  request() {
    const { stage } = this.pane;
    return stage === "torch" && this.isLowered ? ["ir", stage, true] : ["ir", stage];
  }

  /** A long list of arguments and attributes says little, so the text opens at its first op. */
  show(content) {
    const isNew = content.lines.length !== this.content?.lines.length;
    super.show(content);
    const first = this.bestOf(Object.keys(content.links).map(Number));
    if (isNew && first > LONGEST_PREAMBLE && !this.store.selection.label) this.listing.reveal(first);
  }

  toggleLowered() {
    this.isLowered = !this.isLowered;
    this.pane.refresh();
  }

  nameOf(index) {
    return `line ${index + 1} of ${this.pane.stage}`;
  }

  tokensOn(index, kind) {
    const tokens = tokenize(this.content.lines[index], this.content.language);
    return tokens.filter((token) => token[0] === kind).map((token) => token[1]);
  }

  nextValue(direction, event) {
    const values = [...new Set(this.tokensOn(this.listing.cursor, "value"))];
    if (!values.length) return;
    event.preventDefault();
    const at = values.indexOf(this.listing.value?.name);
    const next = at < 0 ? 0 : (at + direction + values.length) % values.length;
    this.describe(this.listing.cursor, values[next]);
  }

  pick(index, value) {
    super.pick(index);
    this.describe(index, value);
  }

  /** With no line, the note says what the stage is for. */
  describe(index, value) {
    if (index === undefined) {
      this.listing.follow(null);
      const { purpose, command, canLower } = this.content;
      const actions = [
        command && copyButton(() => command, "Copy the command"),
        canLower && button(this.isLowered ? "Show as recorded" : "Show as lowered", () => this.toggleLowered()),
      ].filter(Boolean);
      for (const action of actions) action.classList.add("link");
      return fill(this.note, purpose && h("p.purpose", {}, purpose, actions.map((action) => [" ", action])));
    }
    const [op] = this.tokensOn(index, "op");
    const meaning = op && explain(op, this.content.language);
    const ops = this.store.opsOf(this.content.links[index]?.selects ?? this.content.links[index]?.handles ?? []);
    const origin = few(ops.map((x) => x.source), 2);
    fill(
      this.note,
      meaning && h("p", {}, h("code", {}, op), " ", meaning),
      this.describeValue(index, value) || (origin && h("p.quiet", {}, `From ${origin}`)),
    );
  }

  describeValue(index, value) {
    if (!value) return this.listing.follow(null);
    const { definition, uses } = definitionAndUses(this.content.lines, value, index);
    this.listing.follow(value, [definition, ...uses]);
    const jump = (line) => [" ", button(String(line + 1), () => this.listing.goTo(line), { class: "link" })];
    return h(
      "p.uses",
      {},
      [h("code", {}, value), " is defined on line", jump(definition), ` and has ${plural(uses.length, "use")}`],
      [uses.length > 0 && ":", uses.slice(0, USES_LISTED).map(jump), uses.length > USES_LISTED && " …"],
    );
  }
}

export class DebugView extends IrView {
  static isStaged = false;

  constructor(store, pane) {
    super(store, pane, "Debug string");
  }

  request() {
    return ["debug"];
  }

  nameOf(index) {
    return `line ${index + 1} of the debug string`;
  }
}
