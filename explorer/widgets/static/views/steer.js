// Choose a target, flags and a schedule. Every other view then shows that variant.

import { button, copyButton, field, fill, h, menu, offer, press, selectLine, svgImage } from "../dom.js";
import { recipeOf, verdictOf, whyNotChecked } from "./variants.js";
import { View } from "./view.js";


export class SteerView extends View {
  static follows = "_variants _steer_form";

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
    const placeholder = "A schedule or a transform script, if you want one";
    this.editor = h("textarea.editor", { ...plain, wrap: "off", placeholder, "aria-label": "Schedule" });
    this.picture = h("div.form.picture", { hidden: true });
    this.drawing = button("Picture", () => this.draw(this.picture.hidden));
    this.note = h("div.note", { "aria-live": "polite" });
    this.tools = [this.drawing];
    const start = button("Try", () => this.attempt(), { class: "primary" });
    const rows = [h("div.row.bar.target", {}, field("Target", this.target)), h("div.row.bar", {}, this.flags, start)];
    this.body = h("div.column", {}, rows, this.editor, this.picture, this.note);
  }

  request() {
    return ["targets"];
  }

  get typed() {
    return [this.target.value, this.flags.value, this.editor.value];
  }

  /** The kernel keeps what is typed, through other views, devices, traces and a reload. */
  keep() {
    this.failure = null;
    this.store.set("_steer_form", this.typed);
  }

  show({ targets }) {
    const { store } = this;
    const [target, flags, schedule] = store.get("_steer_form");
    offer(this.target, targets, target);
    if (this.flags.value !== flags) this.flags.value = flags;
    if (this.editor.value !== schedule) this.editor.value = schedule;
    const typed = JSON.stringify([target, flags.trim(), schedule.trimEnd()]);
    const own = store.get("_variants").find((x) => x.hasSameOptions && JSON.stringify(x.typed) === typed);
    this.drawing.disabled = !store.overview.hasSchedulePicture;
    this.draw(!this.picture.hidden && !this.drawing.disabled);
    if (this.failure) return fill(this.note, h("pre.message.error", { role: "alert" }, this.failure));
    const link = (text, action) => [" ", button(text, action, { class: "link" })];
    const example = !(schedule + flags).trim() && link("Try an example", () => this.attempt("TryExample", target));
    const copy = own && copyButton(() => recipeOf(own, store), "Copy as Python");
    copy?.classList.add("link");
    const { steering } = store.overview;
    const shown = own?.isShown ? steering && "Every view shows it." : `The other views show the program ${steering || "with no steering"}.`;
    fill(
      this.note,
      h("p", {}, own ? [`Variant ${own.number}: `, verdictOf(own), " ", copy] : "Try compiles it, checks its result and times it.", example),
      own && whyNotChecked(own, store),
      (steering || schedule || flags) && h("p.quiet", {}, shown, steering && link("Remove the steering", () => store.act("RemoveSteering"))),
    );
  }

  /** The pane may have gone on to another view during a compile. */
  refresh() {
    if (!this.signal.aborted) this.pane.refresh();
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

  async attempt(action = "TryVariant", ...values) {
    this.failure = null;
    fill(this.note, "Working…");
    try {
      await this.store.ask(action, ...(values.length ? values : this.typed));
      this.refresh();
    } catch (error) {
      this.failure = error.message;
      this.refresh();
      if (!error.line) return;
      this.draw(false);
      this.editor.focus({ preventScroll: true });
      selectLine(this.editor, error.line);
    }
  }
}
