// The Export panel of the graph: the editor, the files to save, and the line of Python.

import { button, copyButton, download, fill, h } from "../dom.js";

const FILE_TYPES = {
  svg: "image/svg+xml",
  png: "image/png",
  pdf: "application/pdf",
  tex: "application/x-tex",
  pptx: "application/vnd.openxmlformats-officedocument.presentationml.presentation",
  drawio: "application/vnd.jgraph.mxfile",
};

export class FigureExport {
  store; pane; latest;

  /** `latest` waits for the figure with every edit so far, which may not be on show yet. */
  constructor(store, pane, latest, editing, undo) {
    Object.assign(this, { store, pane, latest });
    this.recipe = h("code.recipe");
    this.advice = h("p.error");
    const formats = store.isLive ? Object.keys(FILE_TYPES) : ["svg"];
    const buttons = formats.map((format) => button(format.toUpperCase(), () => this.save(format)));
    const copy = [h("span.grow"), undo, copyButton(async () => this.line(await latest()), "Copy Python")];
    const saving = h("div.row", {}, buttons, store.isLive && copy);
    this.element = h("div.note.exports", { hidden: true }, this.advice, store.isLive && editing, saving, store.isLive && this.recipe);
  }

  line(content) {
    return content && `${this.store.get("_name")}.${content.call}`;
  }

  show(content) {
    fill(this.advice, content?.advice);
    fill(this.recipe, this.line(content));
  }

  async save(format) {
    const { stage, theme } = this.pane;
    const content = await this.latest();
    if (!content) return;
    const saved = format === "svg" ? { bytes: content.svg } : await this.store.act("Export", format, stage, theme, content.options);
    if (saved) download(`${content.name}.${format}`, saved.bytes, FILE_TYPES[format]);
  }
}
