// The figure that `draw()` makes, with pan, zoom, folding, search, details and export.

import { button, facts, fill, h, keys, menu, offer, press, searchBox } from "../dom.js";
import { few, withoutBlanks } from "../format.js";
import { Viewport } from "../viewport.js";
import { FigureEditor } from "./figure_editor.js";
import { FigureExport } from "./figure_export.js";
import { View } from "./view.js";

const PAN_STEP = 60;
const DEPTHS = [[0, "Auto"], [1, "Depth 1"], [2, "Depth 2"], [3, "Depth 3"]];

export class GraphView extends View {
  static isStaged = true;
  static isThemed = true;
  static follows = "presenting _edits";

  constructor(store, pane) {
    super(store, pane);
    this.options = store.kept(`graph ${pane.position}`, { depth: 0, overlay: "", secondOverlay: "" });
    this.editor = new FigureEditor(store, (options) => this.edit(options), () => this.takeFocus());
    this.secondOverlays = menu("Second overlay", (secondOverlay) => this.change({ secondOverlay }));
    Object.assign(this, { parts: [], edges: [], query: "" });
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
    const editing = [this.editor.element, h("div.row", {}, this.editor.choices, this.secondOverlays)];
    this.exports = new FigureExport(store, pane, () => this.latest(), editing, this.editor.undo);
    store.watch("_name", () => this.exports.show(this.content), this.signal);
    const zooms = h(
      "div.zooms",
      {},
      button("−", () => this.viewport.zoom(0.8), { "aria-label": "Zoom out", class: "minor" }),
      button("+", () => this.viewport.zoom(1.25), { "aria-label": "Zoom in", class: "minor" }),
      button("Fit", () => this.viewport.fit()),
    );
    this.body = h("div.column", {}, h("div.stack", {}, this.viewport.element, zooms), this.details, this.exports.element);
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
      e: () => this.nextEdge(),
      u: () => this.store.isLive && this.store.undoEdit(),
      "/": () => this.search.input.focus(),
    });
  }

  request(edits = this.store.edits) {
    const { secondOverlay, ...options } = this.options;
    if (options.overlay && secondOverlay) options.overlay = [options.overlay, secondOverlay];
    return ["graph", this.pane.stage, this.pane.theme, withoutBlanks({ ...edits, ...options })];
  }

  /** The figure with every edit so far, or nothing if it cannot be drawn. */
  latest() {
    return this.store.document(this.request()).then((forms) => this.formOf(forms), () => null);
  }

  change(options) {
    Object.assign(this.options, options);
    this.pane.refresh();
  }

  /** One step of undo. An edit that cannot be drawn, such as a bad formula, is taken back. */
  edit(options) {
    const { store } = this;
    const [earlier, edits] = [store.get("_edits"), withoutBlanks({ ...store.edits, ...options })];
    if (JSON.stringify(edits) === JSON.stringify(store.edits)) return;
    this.editor.refuse(null);
    // This asks before the pane does, and so hears of a failure first.
    store.document(this.request(edits)).catch((error) => {
      store.set("_edits", earlier);
      if (this.exports.element.hidden) store.report(error);
      else this.editor.refuse(error.message);
    });
    store.set("_edits", [...earlier, edits]);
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
    const { firstStages, firstOverlays } = this.store.overview;
    const isFirst = firstStages.includes(this.pane.stage);
    const overlays = this.store.overview.overlays.filter(([name]) => isFirst || !firstOverlays.includes(name));
    if (!overlays.some(([name]) => name === this.options.overlay)) this.options.overlay = "";
    this.depths.hidden = !isFirst;
    if (this.depths.hidden) this.depths.value = this.options.depth = 0;
    offer(this.overlays, [["", "Overlay"], ...overlays], this.options.overlay).hidden = !overlays.length;
    const others = this.options.overlay ? overlays.filter(([name]) => name !== this.options.overlay) : [];
    if (!others.some(([name]) => name === this.options.secondOverlay)) this.options.secondOverlay = "";
    offer(this.secondOverlays, [["", "Second overlay"], ...others], this.options.secondOverlay).hidden = !others.length;
  }

  /** The strip cut into columns, if there is such a form and the pane is wide enough for it. */
  formOf(forms) {
    const { compact } = forms;
    const { clientWidth } = this.viewport.element;
    const fits = compact && clientWidth >= compact.options.fit[0] * (this.store.get("presenting") ? 2 : 1);
    return fits ? compact : forms;
  }

  adapt() {
    if (!this.forms || this.formOf(this.forms) === this.content) return;
    this.show(this.forms);
    this.mark(true);
  }

  show(forms) {
    this.forms = forms;
    const content = this.formOf(forms);
    const svg = new DOMParser().parseFromString(content.svg, "image/svg+xml").documentElement;
    const picture = document.adoptNode(svg);
    const frame = [this.pane.stage, this.store.edits.fit, this.options.depth, this.store.overview.trace, content === forms].join();
    if (this.frame !== frame) this.viewport.isUntouched = true;
    const graph = `${this.pane.stage} ${this.store.overview.trace}`;
    const held = graph === this.graph && this.current?.paths[0];
    this.graph = graph;
    this.frame = frame;
    this.isFirstFigure = !this.content;
    this.content = content;
    this.parts = content.parts.map((part) => ({ ...part, element: picture.querySelector(`[data-id="${part.id}"]`) }));
    this.edges = this.store.isLive ? [...picture.querySelectorAll("[data-link]")].map((element) => this.edgeOf(element)) : [];
    this.viewport.show(picture);
    // What was in hand stays so, so that it can be given a colour after its label.
    const isHeld = (part) => (this.toggled ? part.key === this.toggled : part.paths.includes(held));
    const moved = [...this.parts, ...this.edges].find(isHeld);
    this.isRedrawn = Boolean(moved);
    this.setCurrent(moved);
    if (moved) this.viewport.reveal(moved.element);
    this.toggled = null;
    this.highlightMatches();
    this.exports.show(content);
  }

  /** An edge as a part. It gets an unseen twin that is wide enough to click. */
  edgeOf(element) {
    const [source, target] = element.dataset.link.split(" ").map((id) => this.parts.find((part) => part.id === id));
    const twin = element.querySelector("path").cloneNode();
    twin.setAttribute("class", "reach");
    element.append(twin);
    const paths = source.paths.flatMap((from) => target.paths.map((to) => `${from} -> ${to}`));
    return { element, source, paths, label: `${source.label} → ${target.label}`, module: "", ops: [], handles: [], inputs: [] };
  }

  /** Picks the edges that leave the node in hand, one after another. */
  nextEdge() {
    const leaving = this.edges.filter((edge) => edge.source === (this.current?.source ?? this.current));
    if (leaving.length) this.pick(leaving[(leaving.indexOf(this.current) + 1) % leaving.length]);
  }

  takeFocus() {
    this.viewport.element.focus({ preventScroll: true });
  }

  partAt(event) {
    const element = event.target.closest("[data-id], [data-link]");
    return this.parts.find((part) => part.id === element?.dataset.id) ?? this.edges.find((edge) => edge.element === element);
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
    const from = this.current?.isCluster ? nodes.findIndex((x) => this.holds(this.current, x)) - 1 : nodes.indexOf(this.current?.source ?? this.current);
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
    const { edits } = this.store;
    this.edit({ [into]: [...(edits[into] ?? []), part.key], [outOf]: edits[outOf]?.filter(isOutside) });
    this.takeFocus();
  }

  setCurrent(part) {
    this.current?.element.classList.remove("cursor");
    this.current = part;
    this.editor.show(part);
    if (!part) return fill(this.details);
    part.element.classList.add("cursor");
    const ops = this.store.opsOf(part.handles);
    const parameters = part.inputs.map((index) => this.store.overview.parameters[index]).filter(Boolean);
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
    // The kernel keeps the selection through a reload, but not which node was in hand.
    const outlined = this.parts.filter((part) => !part.isCluster && isSelected(part));
    if (this.isFirstFigure && outlined.length === 1) this.setCurrent(outlined[0]);
    this.isFirstFigure = false;
    const { isRedrawn } = this;
    this.isRedrawn = false;
    if (!reveal || isRedrawn || (this.current && isSelected(this.current))) return;
    this.setCurrent(null);
    if (outlined.length) this.viewport.reveal(outlined[0].element);
  }

  /** A folded node matches by what is inside it too. */
  highlightMatches() {
    const { parameters } = this.store.overview;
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
    const { element } = this.exports;
    element.hidden = !element.hidden;
    this.details.hidden = !element.hidden;
    press(this.exportButton, !element.hidden);
  }

  close() {
    this.viewport.close();
  }
}
