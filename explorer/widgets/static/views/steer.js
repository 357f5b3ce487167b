// Choose a target, flags and a schedule. Every other view then shows that variant.

import { button, copyButton, field, fill, h, menu, offer, press, selectLine, svgImage } from "../dom.js";
import { verdictOf } from "./variants.js";
import { View } from "./view.js";

const EXAMPLE = 'Schedule(op="aten.mm")\n.tile(64, 64, 128)\n.tile(4, 64, 1)\n.vectorize()';

export class SteerView extends View {
  static follows = "_changes";

  constructor(store, pane) {
    super(store, pane);
    const onkeydown = (event) => {
      if (event.key !== "Enter" || !(event.target === this.flags || event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      event.stopPropagation();
      this.attempt();
    };
    const plain = { spellcheck: "false", autocapitalize: "off", onkeydown, oninput: () => this.keep() };
    this.target = menu("Target", () => this.keep());
    this.flags = h("input.grow.mono", { ...plain, placeholder: "Flags: --iree-opt-level=O1", "aria-label": "Compiler flags" });
    const placeholder = `A schedule, or a transform script:\n\n${EXAMPLE}`;
    this.editor = h("textarea.editor", { ...plain, wrap: "off", placeholder, "aria-label": "Schedule" });
    this.picture = h("div.form.picture", { hidden: true });
    this.drawing = button("Picture", () => this.draw(this.picture.hidden));
    this.note = h("div.note", { "aria-live": "polite" });
    this.tools = [this.drawing];
    const start = button("Try", () => this.attempt(), { class: "primary" });
    const rows = [h("div.row.bar.target", {}, field("Target", this.target)), h("div.row.bar", {}, this.flags, start)];
    this.body = h("div.column", {}, rows, this.editor, this.picture, this.note);
    this.memory = store.kept("steer", {});
  }

  request() {
    return ["steering", this.store.get("_changes")];
  }

  get typed() {
    return [this.target.value, this.flags.value, this.editor.value];
  }

  /** What is typed outlives a look at another view. A verdict goes with the first key. */
  keep() {
    this.memory.typed = this.typed;
    fill(this.note);
  }

  show({ targets, typed, variants }) {
    const key = JSON.stringify(typed);
    if (key !== this.memory.key) Object.assign(this.memory, { key, typed });
    offer(this.target, targets, this.memory.typed[0]);
    [, this.flags.value, this.editor.value] = this.memory.typed;
    const isPlain = !this.store.get("optimize");
    const own = variants.find((x) => JSON.stringify(x.typed) === JSON.stringify(this.typed) && x.isPlain === isPlain);
    const copy = own && copyButton(() => own.recipe, "Copy as Python");
    copy?.classList.add("link");
    fill(this.note, own ? h("p", {}, `Variant ${own.number}: `, verdictOf(own), " ", copy) : "Try compiles it, checks its result and times it.");
    this.drawing.disabled = !typed[2].includes("Schedule(");
    this.draw(!this.picture.hidden && !this.drawing.disabled);
  }

  async draw(isShown) {
    press(this.drawing, isShown);
    [this.picture.hidden, this.editor.hidden] = [!isShown, isShown];
    if (!isShown) return;
    try {
      const { svg } = await this.store.document(["schedule"]);
      fill(this.picture, svgImage(svg, "The schedule's loops, tiles and working sets"));
    } catch (error) {
      fill(this.picture, h("pre.error", { role: "alert" }, error.message));
    }
  }

  async attempt() {
    this.memory.typed = [this.target.value, this.flags.value.trim(), this.editor.value.trimEnd()];
    fill(this.note, "Working…");
    try {
      await this.store.ask("TryVariant", ...this.typed);
    } catch (error) {
      fill(this.note, h("pre.error", { role: "alert" }, error.message));
      if (!error.line) return;
      this.draw(false);
      this.editor.focus({ preventScroll: true });
      selectLine(this.editor, error.line);
    }
  }
}
