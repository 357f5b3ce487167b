// The figure that `draw()` makes, with pan, zoom, folding, search, details and export.

import { button, copyButton, download, facts, field, fill, h, keys, menu, offer, press, searchBox } from "../dom.js";
import { few } from "../format.js";
import { Viewport } from "../viewport.js";
import { FigureEditor, UNEDITED } from "./figure_editor.js";
import { View } from "./view.js";

const PAN_STEP = 60;
const FILE_TYPES = {
  svg: "image/svg+xml",
  png: "image/png",
  pdf: "application/pdf",
  tex: "application/x-tex",
  pptx: "application/vnd.openxmlformats-officedocument.presentationml.presentation",
};
const DEPTHS = [[0, "Auto"], [1, "Depth 1"], [2, "Depth 2"], [3, "Depth 3"]];
const PAGES = [["", "Any size"], ["slide", "Slide"], ["column", "Column"], ["page", "Page"]];

export class GraphView extends View {
  static isStaged = true;
  static isThemed = true;
  static follows = "presenting";

  constructor(store, pane) {
    super(store, pane);
    const plain = { depth: 0, overlay: "", secondOverlay: "", fit: "", style: "", direction: "", expand: [], collapse: [] };
    this.options = store.kept(`graph ${pane.position}`, { ...plain, ...UNEDITED });
    this.editor = new FigureEditor(this.options, (options) => this.edit(options));
    this.secondOverlays = menu("Second overlay", (secondOverlay) => this.change({ secondOverlay }));
    Object.assign(this, { parts: [], query: "" });
    const attributes = {
      tabindex: 0,
      role: "group",
      "aria-label": "Graph. Arrow keys move between nodes; Enter opens and Backspace closes a module.",
      onclick: (event) => this.click(event),
      ondblclick: () => this.toggle(this.current),
      onkeydown: this.keyboard(),
    };
    this.viewport = new Viewport(attributes, () => this.legibleScale(), () => this.adapt());
    this.search = searchBox((query) => this.find(query), (direction) => this.step(direction));
    this.overlays = menu("Overlay", (overlay) => this.change({ overlay }));
    this.depths = offer(menu("Detail", (depth) => this.change({ depth: Number(depth) })), DEPTHS, this.options.depth);
    this.exportButton = press(button("Export", () => this.toggleExport(), { class: "minor" }), false);
    this.tools = [this.search.element, store.isLive ? this.overlays : this.depths, this.exportButton];
    this.details = h("div.note.details", { "aria-live": "polite" });
    this.recipe = h("code.recipe");
    this.advice = h("p.error");
    this.exports = this.exportPanel();
    const zooms = h(
      "div.zooms",
      {},
      button("−", () => this.viewport.zoom(0.8), { "aria-label": "Zoom out", class: "minor" }),
      button("+", () => this.viewport.zoom(1.25), { "aria-label": "Zoom in", class: "minor" }),
      button("Fit", () => this.viewport.fit()),
    );
    this.body = h("div.column", {}, h("div.stack", {}, this.viewport.element, zooms), this.details, this.exports);
  }

  keyboard() {
    const move = (dx, dy) => (event) =>
      event.shiftKey ? this.viewport.pan(-dx * PAN_STEP, -dy * PAN_STEP) : this.walk(dx + dy);
    return keys({
      ArrowLeft: move(-1, 0),
      ArrowRight: move(1, 0),
      ArrowUp: move(0, -1),
      ArrowDown: move(0, 1),
      Enter: () => this.toggle(this.current),
      Backspace: () => this.toggle(this.clusterAround(this.current)),
      "+": () => this.viewport.zoom(1.25),
      "=": () => this.viewport.zoom(1.25),
      "-": () => this.viewport.zoom(0.8),
      0: () => this.viewport.fit(),
      "/": () => this.search.input.focus(),
    });
  }

  request() {
    const { secondOverlay, ...options } = this.options;
    if (options.overlay && secondOverlay) options.overlay = [options.overlay, secondOverlay];
    const chosen = Object.entries(options).filter(([, value]) => (typeof value === "object" ? Object.keys(value).length : value));
    return ["graph", this.pane.stage, this.pane.theme, Object.fromEntries(chosen)];
  }

  change(options) {
    Object.assign(this.options, options);
    this.pane.refresh();
  }

  /** The module stays in hand, so that it can be given a colour after its label. */
  edit(options) {
    this.toggled = this.current?.key;
    this.change(options);
  }

  legibleScale() {
    const smallest = this.store.get("presenting") ? 20 : 10;
    return smallest / (this.content?.smallestFont || smallest);
  }

  /** Offered even if the last choice failed, so that it can be taken back. */
  prepare() {
    // A zoom that suited the room does not suit the desk.
    if (this.wasPresenting !== this.store.get("presenting")) this.viewport.isUntouched = true;
    this.wasPresenting = this.store.get("presenting");
    const { firstStages, firstOverlays } = this.store.subject;
    const isFirst = firstStages.includes(this.pane.stage);
    const overlays = this.store.subject.overlays.filter(([name]) => isFirst || !firstOverlays.includes(name));
    if (!overlays.some(([name]) => name === this.options.overlay)) this.options.overlay = "";
    this.depths.hidden = !isFirst;
    if (this.depths.hidden) this.depths.value = this.options.depth = 0;
    offer(this.overlays, [["", "Overlay"], ...overlays], this.options.overlay).hidden = !overlays.length;
    const others = this.options.overlay ? overlays.filter(([name]) => name !== this.options.overlay) : [];
    if (!others.some(([name]) => name === this.options.secondOverlay)) this.options.secondOverlay = "";
    offer(this.secondOverlays, [["", "Second overlay"], ...others], this.options.secondOverlay).hidden = !others.length;
  }

  /** The strip cut into columns, if there is such a form and the pane is wide enough for it. */
  formOf({ compact }) {
    const { clientWidth } = this.viewport.element;
    const fits = compact && clientWidth >= compact.options.fit[0] * (this.store.get("presenting") ? 2 : 1);
    return fits ? compact : this.forms;
  }

  adapt() {
    if (!this.forms || this.formOf(this.forms) === this.content) return;
    this.show(this.forms);
    this.mark(true);
  }

  /** The stage, the theme and the options of the picture in view. */
  get drawn() {
    return [this.pane.stage, this.pane.theme, this.content.options];
  }

  show(forms) {
    this.forms = forms;
    const content = this.formOf(forms);
    const svg = new DOMParser().parseFromString(content.svg, "image/svg+xml").documentElement;
    const picture = document.adoptNode(svg);
    const frame = [this.pane.stage, this.options.fit, this.options.depth, this.store.subject.trace, content === forms].join();
    if (this.frame !== frame) this.viewport.isUntouched = true;
    this.frame = frame;
    this.content = content;
    this.parts = content.parts.map((part) => ({ ...part, element: picture.querySelector(`[data-id="${part.id}"]`) }));
    this.viewport.show(picture);
    const moved = this.parts.find((part) => part.key && part.key === this.toggled);
    this.setCurrent(moved);
    if (moved) this.viewport.reveal(moved.element);
    this.toggled = null;
    this.highlightMatches();
    fill(this.advice, content.advice);
    this.showRecipe();
  }

  partAt(event) {
    const id = event.target.closest("[data-id]")?.dataset.id;
    return this.parts.find((part) => part.id === id);
  }

  /** The first of two clicks may move the graph, so the second picks nothing. */
  click(event) {
    if (!this.viewport.wasDragged && event.detail < 2) this.pick(this.partAt(event));
  }

  /** A weight that a node merely uses is not selected along with it. */
  pick(part) {
    if (part && !part.handles.length) this.store.selectInputs(part.inputs, this);
    else this.store.select(part && this.nameOf(part), { handles: part?.handles }, this);
    this.setCurrent(part);
    if (part && !part.isCluster) this.viewport.reveal(part.element);
  }

  nameOf({ label, module }) {
    return module && !label.includes(module) ? `${label} (${module})` : label;
  }

  walk(direction) {
    const nodes = this.parts.filter((part) => !part.isCluster);
    const from = this.current?.isCluster ? nodes.findIndex((x) => this.holds(this.current, x)) - 1 : nodes.indexOf(this.current);
    const next = nodes[Math.max(0, from + direction)];
    if (next) this.pick(next);
  }

  holds(cluster, part) {
    return cluster !== part && part.ops.length > 0 && part.ops.every((op) => cluster.ops.includes(op));
  }

  /** A plain container is drawn with no frame, and can be closed all the same. */
  clusterAround(part) {
    if (!part) return null;
    const framed = this.parts.findLast((other) => other.isCluster && other.key && this.holds(other, part));
    const path = part.key ? part.module.split(".").slice(0, -1).join(".") : part.module;
    return framed ?? (path ? { key: path, label: path, isCluster: true } : null);
  }

  toggle(part) {
    if (!part?.key || !this.store.isLive) return;
    const [into, outOf] = part.isCluster ? ["collapse", "expand"] : ["expand", "collapse"];
    const isOutside = (key) => key !== part.key && !(part.isCluster && key.startsWith(`${part.key}.`));
    this.toggled = part.key;
    this.change({ [into]: [...this.options[into], part.key], [outOf]: this.options[outOf].filter(isOutside) });
    this.viewport.element.focus({ preventScroll: true });
  }

  setCurrent(part) {
    this.current?.element.classList.remove("cursor");
    this.current = part;
    this.editor.show(part);
    if (!part) return fill(this.details);
    part.element.classList.add("cursor");
    const ops = this.store.opsOf(part.handles);
    const parameters = part.inputs.map((index) => this.store.subject.parameters[index]).filter(Boolean);
    const around = this.clusterAround(part);
    const actions = this.store.isLive && [
      part.key && button(part.isCluster ? "Close" : "Open", () => this.toggle(part)),
      around && button(`Close ${around.label}`, () => this.toggle(around)),
    ];
    fill(
      this.details,
      h("div.row", {}, h("strong.grow", {}, this.nameOf(part)), actions),
      facts([
        ["Result", ops.at(-1)?.type],
        ["Line", few(ops.map((op) => op.place))],
        ["Inputs", few(parameters.map(({ name, type }) => `${name} ${type}`), 2)],
        ["Runs on", few(ops.map((op) => op.tier).filter((tier) => tier !== "compiled"))],
      ]),
    );
  }

  mark(reveal) {
    const { store } = this;
    const isSelected = (part) => (part.isCluster ? store.covers(part) : store.touches(part));
    for (const part of this.parts) part.element.classList.toggle("selected", isSelected(part));
    if (!reveal || (this.current && isSelected(this.current))) return;
    this.setCurrent(null);
    const first = this.parts.find((part) => !part.isCluster && isSelected(part));
    if (first) this.viewport.reveal(first.element);
  }

  /** A folded node matches by what is inside it too. */
  highlightMatches() {
    const { parameters } = this.store.subject;
    const words = (part) => [
      part.element.textContent,
      part.module,
      ...(part.isCluster ? [] : this.store.opsOf(part.handles).flatMap((op) => [op.name, op.source])),
      ...(part.isCluster ? [] : part.inputs.map((index) => parameters[index]?.name)),
    ];
    const isMatch = (part) => words(part).some((word) => word?.toLowerCase().includes(this.query));
    this.matches = this.query ? this.parts.filter(isMatch) : [];
    for (const part of this.parts) part.element.classList.toggle("found", this.matches.includes(part));
    this.search.count.textContent = this.query && this.matches.length;
  }

  find(query) {
    this.query = query;
    this.highlightMatches();
    if (this.matches.length) this.viewport.reveal(this.matches[0].element);
  }

  /** Picks the next search match or, with no search, looks at the next selected node. */
  step(direction) {
    const stops = this.query ? this.matches : this.parts.filter((x) => !x.isCluster && this.store.touches(x));
    if (!stops.length) return;
    const at = stops.indexOf(this.current);
    const index = at < 0 ? 0 : (at + direction + stops.length) % stops.length;
    if (this.query) {
      this.pick(stops[index]);
      this.search.count.textContent = `${index + 1}/${stops.length}`;
    } else this.setCurrent(stops[index]);
    this.viewport.reveal(stops[index].element);
  }

  toggleExport() {
    this.exports.hidden = !this.exports.hidden;
    this.details.hidden = !this.exports.hidden;
    press(this.exportButton, !this.exports.hidden);
    this.showRecipe();
  }

  exportPanel() {
    const formats = this.store.isLive ? Object.keys(FILE_TYPES) : ["svg"];
    const python = [
      field("Fit to", offer(menu("Fit to", (fit) => this.change({ fit })), PAGES, this.options.fit)),
      ...this.editor.choices,
      this.secondOverlays,
    ];
    const copy = [h("span.grow"), copyButton(() => this.recipe.textContent, "Copy Python")];
    const buttons = formats.map((format) => button(format.toUpperCase(), () => this.save(format)));
    const editing = this.store.isLive && [h("div.row", {}, python), this.editor.element];
    const saving = h("div.row", {}, buttons, this.store.isLive && copy);
    return h("div.note.exports", { hidden: true }, editing, saving, this.advice, this.recipe);
  }

  async showRecipe() {
    if (this.exports.hidden || !this.store.isLive || !this.content) return;
    const asked = (this.lastRecipe = this.store.act("GetRecipe", ...this.drawn));
    const code = await asked;
    if (asked === this.lastRecipe) fill(this.recipe, code);
  }

  async save(format) {
    const saved = format === "svg" ? { bytes: this.content.svg } : await this.store.act("Export", format, ...this.drawn);
    if (saved) download(`${this.content.name}.${format}`, saved.bytes, FILE_TYPES[format]);
  }

  close() {
    this.viewport.close();
  }
}
