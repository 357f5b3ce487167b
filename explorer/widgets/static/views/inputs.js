// Trace the model again, on other shapes and dtypes or in the other mode; or give an opened file
// other arguments.

import { field, fill, h, menu, offer } from "../dom.js";
import { plural } from "../format.js";
import { View } from "./view.js";

const MODES = [["", "As it is"], ["train", "Train"], ["eval", "Eval"]];

export class InputsView extends View {
  constructor(store, pane) {
    super(store, pane);
    this.form = h("form.form", {
      onsubmit: (event) => this.submit(event),
      // JupyterLab cancels the Enter that would submit the form.
      onkeydown: (event) => event.key === "Enter" && event.target.matches("input") && this.submit(event),
    });
    this.note = h("div.note", { "aria-live": "polite" });
    this.body = h("div.column", {}, this.form, this.note);
  }

  request() {
    return this.store.overview.isOpened ? ["arguments"] : null;
  }

  showArguments(given) {
    const input = (value, label, placeholder) => h("input.mono", { value, placeholder, "aria-label": label, spellcheck: "false" });
    this.fields = given.map(({ name, type, shape, values }) => ({
      name: h("code", { title: type }, name),
      shape: input(shape, `Shape of ${name}`, "scalar"),
      values: input(values, `Values of ${name}`, "values as they are"),
    }));
    const hint = "Values are repeated to fill the shape. Only a dynamic size can change.";
    fill(this.note, !given.length && "There are no inputs to change. If the file has several functions, choose one above.");
    fill(
      this.form,
      h("div.grid", {}, this.fields.map(Object.values)),
      given.length > 0 && [h("div.row", {}, h("button.primary", { type: "submit" }, "Use these")), h("p.quiet", {}, hint)],
    );
  }

  show(content) {
    if (content) {
      const given = JSON.stringify(content.arguments); // what is typed stays while these do
      if (given !== this.given) this.showArguments(content.arguments);
      this.given = given;
      return;
    }
    const { inputs, dtypes, mode, trace, ops } = this.store.overview;
    fill(this.note, `This trace has ${plural(ops.length, "op")}.`);
    if (trace === this.trace) return;
    const hadFocus = this.form.matches(":focus-within");
    this.trace = trace;
    this.fields = inputs.map(({ name, shape, dtype }) => ({
      name,
      shape: h("input.mono", { value: shape, "aria-label": `Shape of ${name}`, spellcheck: "false" }),
      dtype: offer(menu(`Dtype of ${name}`, () => {}), [...new Set([...dtypes, dtype])].map((x) => [x, x]), dtype),
    }));
    this.mode = offer(menu("Mode", () => {}), MODES, mode ?? "");
    const submit = h("button.primary", { type: "submit" }, "Trace again");
    fill(
      this.form,
      h("div.grid", {}, this.fields.map(({ name, shape, dtype }) => [h("code", {}, name), shape, dtype])),
      h("div.row", {}, mode !== null && field("Mode", this.mode), submit),
      h("p.quiet", {}, "A new shape repeats or crops the example's values. Write ?\u20608 for a size that is free, with 8 as its example. Your model and tensors stay as they are."),
    );
    if (hadFocus) submit.focus({ preventScroll: true });
  }

  async submit(event) {
    event.preventDefault();
    const { store } = this;
    const typed = this.fields.map(({ shape, dtype, values }) => [shape.value, (values ?? dtype).value]);
    fill(this.note, store.overview.isOpened ? "" : "Tracing…");
    try {
      await (store.overview.isOpened ? store.ask("SetInputs", typed) : store.ask("Retrace", typed, this.mode.value));
    } catch (error) {
      fill(this.note, h("span.error", { role: "alert" }, error.message));
    }
  }
}
