// The controls for the author's own choices: a figure's style, and the look of one node or edge.
// They are made once and only updated, so that an edit never takes the focus away.

import { button, field, fill, h, menu, offer, press } from "../dom.js";
import { withEntries, withGroup } from "../format.js";

const CHOICES = [
  ["Fit to", "fit", [["", "Any size"], ["slide", "Slide"], ["column", "Column"], ["page", "Page"]]],
  ["Style", "style", [["", "Code"], ["paper", "Paper"]]],
  ["Flow", "direction", [["", "Auto"], ["down", "Down"], ["up", "Up"], ["right", "Right"]]],
];
const SHAPES = [["", "All"], ["batch", "No batch"], ["shapes", "None"]];

export class FigureEditor {
  store; leave; part = null;

  /** `edit` changes some options and draws again. `leave` takes the focus from a control. */
  constructor(store, edit, leave) {
    Object.assign(this, { store, leave });
    const choice = ([label, name, values]) => [name, offer(menu(label, (value) => edit({ [name]: value })), values, "")];
    this.menus = Object.fromEntries(CHOICES.map(choice));
    const leaveOut = (name) => edit({ shapes: name === "shapes" ? false : "", batch: name === "batch" ? false : "" });
    this.menus.shapes = offer(menu("Shapes", leaveOut), SHAPES, "");
    this.choices = Object.values(this.menus).map((element) => field(element.getAttribute("aria-label"), element));

    const input = (type, edited) => {
      const commit = () => this.part && edit(edited(store.edits, this.part.paths, element.value.trim()));
      // JupyterLab cancels the Enter that would commit a field.
      const onkeydown = (event) => {
        if (event.key !== "Enter" || event.isComposing) return;
        event.preventDefault();
        event.stopPropagation();
        commit();
      };
      const element = h("input", { type, onkeydown, onchange: commit });
      return element;
    };
    this.label = input("text", ({ labels = {} }, paths, text) => ({ labels: withEntries(labels, paths, text) }));
    this.colour = input("color", ({ colors = {} }, paths, rgb) => ({ colors: withEntries(colors, paths, rgb) }));
    this.group = input("text", ({ groups = {} }, paths, name) => ({ groups: withGroup(groups, paths, name) }));
    this.callout = button("Callout", () => {
      const { callouts = [], collapse = [] } = store.edits;
      const others = callouts.filter((path) => !this.part.paths.includes(path));
      const chosen = others.length < callouts.length ? others : [...others, this.part.paths[0]];
      edit({ callouts: chosen, collapse: collapse.filter((key) => key !== this.part.key) });
    });
    this.hide = button("Hide", () => edit({ hide: [...(store.edits.hide ?? []), ...this.part.paths] }));
    this.undo = button("Undo", () => store.undoEdit());
    const fields = [field("Label", this.label), field("Colour", this.colour), field("Group", this.group)];
    this.refusal = h("p.error", { role: "alert" });
    this.element = h("div.authoring", {}, h("div.row", {}, fields, this.callout, this.hide), this.refusal);
    this.show(null);
  }

  /** Says why the last edit was taken back, or with no message that all is well. */
  refuse(message) {
    fill(this.refusal, message);
  }

  show(given) {
    const { edits } = this.store;
    const part = given?.paths.length ? given : null;
    const [path] = part?.paths ?? [];
    const isSame = path === this.part?.paths[0];
    const focused = this.element.getRootNode().activeElement;
    this.part = part;
    for (const [name, element] of Object.entries(this.menus)) element.value = edits[name] ?? "";
    this.menus.shapes.value = ["shapes", "batch"].find((name) => edits[name] === false) ?? "";
    const group = Object.keys(edits.groups ?? {}).find((name) => edits.groups[name].includes(path));
    const values = [[this.label, edits.labels?.[path]], [this.colour, edits.colors?.[path] ?? "#ffffff"], [this.group, group]];
    for (const [element, value] of values) {
      if (!isSame || element !== focused) element.value = value ?? ""; // or typing would be lost
    }
    this.label.placeholder = part ? part.label : "Click a node or an edge";
    press(this.callout, edits.callouts?.includes(path));
    const usable = new Map([this.label, this.colour, this.group, this.hide].map((x) => [x, Boolean(part)]));
    usable.set(this.callout, Boolean(part?.key)).set(this.undo, this.store.get("_edits").length > 1);
    // A disabled control would hand the keyboard to the notebook.
    if (usable.get(focused) === false) this.leave();
    for (const [element, isUsable] of usable) element.disabled = !isUsable;
  }
}
