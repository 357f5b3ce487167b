// The author's own choices for a figure: its style, and the label, colour and group of a module.

import { button, field, fill, h, menu, offer } from "../dom.js";
import { withEntries, withGroup } from "../format.js";

const STYLES = [["", "Code"], ["paper", "Paper"]];
const DIRECTIONS = [["", "Auto"], ["down", "Down"], ["up", "Up"], ["right", "Right"]];

export const UNEDITED = { labels: {}, colors: {}, groups: {}, hide: [] };

export class FigureEditor {
  /** `options` are the view's own, and `change` sets some of them and draws again. */
  constructor(options, change) {
    this.options = options;
    this.change = change;
    const choice = (label, name, values) =>
      field(label, offer(menu(label, (value) => change({ [name]: value })), values, options[name]));
    this.choices = [choice("Style", "style", STYLES), choice("Flow", "direction", DIRECTIONS)];
    this.element = h("div.row.authoring");
    this.show(null);
  }

  show(part) {
    const { options, change } = this;
    const isEdited = Object.keys(UNEDITED).some((name) => Object.keys(options[name]).length);
    const undo = isEdited && button("Undo edits", () => change(UNEDITED));
    const paths = part?.paths ?? [];
    if (!paths.length) return fill(this.element, h("span.grow", {}, "Click a module to label, colour, group or hide it."), undo);
    const [path] = paths;
    // JupyterLab cancels the Enter that would commit a field.
    const onkeydown = (event) => event.key === "Enter" && !event.isComposing && event.target.blur();
    const input = (label, type, value, edited) =>
      field(label, h("input", { type, value, onkeydown, onchange: (event) => change(edited(event.target.value.trim())) }));
    const group = Object.keys(options.groups).find((name) => options.groups[name].includes(path));
    fill(
      this.element,
      input("Label", "text", options.labels[path] ?? "", (text) => ({ labels: withEntries(options.labels, paths, text) })),
      input("Colour", "color", options.colors[path] ?? "#ffffff", (rgb) => ({ colors: withEntries(options.colors, paths, rgb) })),
      input("Group", "text", group ?? "", (name) => ({ groups: withGroup(options.groups, paths, name) })),
      button("Hide", () => change({ hide: [...options.hide, ...paths] })),
      undo,
    );
  }
}
