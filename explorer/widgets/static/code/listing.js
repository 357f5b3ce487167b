// Lines of code, of which only those in view exist as elements.

import { button, clamp, fill, h, keys, press, searchBox } from "../dom.js";
import { aroundChange, briefly, coloured, cropped, difference, occurrences, widthOf, wrapped } from "./line.js";

const SPARE_LINES = 8;

export class Listing {
  lines = []; brief = []; texts = []; // whole, shortened, and as they are shown
  language; numbers; kinds; twins; // as `show` takes them
  wraps = true; tops = [0]; lineHeight;
  cursor = -1; query = ""; matches = [];
  rows = new Map(); marks = new Map(); spelledOut = new Set();

  /** `onPick` is called when a line is clicked, or reached by keyboard. */
  constructor(label, onPick = (_index, _valueName) => {}) {
    this.onPick = onPick;
    this.probe = h("span.probe", { "aria-hidden": "true" }, "0".repeat(50));
    this.sheet = h("div.sheet", { onclick: (event) => this.click(event) });
    this.ruler = h("div.ruler", { "aria-hidden": "true" });
    this.scroller = h(
      "div.scroller",
      { tabindex: 0, role: "group", "aria-label": label, onscroll: () => this.paint(), onkeydown: this.keyboard() },
      this.sheet,
    );
    this.element = h("div.listing", {}, this.probe, this.scroller, this.ruler);
    this.search = searchBox((query) => this.find(query), (direction) => this.step(direction));
    this.wrapButton = press(button("Wrap", () => this.toggleWrap(), { class: "minor" }), true);
    this.resizing = new ResizeObserver(() => this.measure());
    this.resizing.observe(this.scroller);
    this.resizing.observe(this.probe);
  }

  keyboard() {
    const page = () => Math.floor(this.scroller.clientHeight / this.lineHeight) - 1;
    return keys({
      ArrowDown: () => this.moveTo(this.cursor + 1),
      ArrowUp: () => this.moveTo(this.cursor - 1),
      PageDown: () => this.moveTo(this.cursor + page()),
      PageUp: () => this.moveTo(this.cursor - page()),
      Home: () => this.moveTo(0),
      End: () => this.moveTo(this.lines.length - 1),
      Enter: () => (this.moveTo(this.cursor), this.spellOut(this.cursor)),
      n: () => this.step(1),
      N: () => this.step(-1),
      "/": () => this.search.input.focus(),
    });
  }

  /** `numbers` replaces 1, 2, 3, ... and `kinds` gives a line a class, such as "added".
   * `twins` pairs each line of a diff with the one that it replaces, or that replaces it. */
  show({ lines, language, numbers = null, kinds = {}, twins = {} }) {
    if (lines.length !== this.lines.length) {
      this.scroller.scrollTo(0, 0);
      this.cursor = -1;
    }
    Object.assign(this, { lines, language, numbers, kinds, twins, value: null, marks: new Map() });
    const largest = numbers ? numbers.reduce((a, b) => Math.max(a, b), 0) : lines.length;
    this.gutter = String(largest).length + 3;
    this.matches = this.matching();
    this.search.count.textContent = this.query && this.matches.length;
    const isIr = language === "mlir" || language === "aten";
    const shortened = (line, index) => (index in twins ? aroundChange(line, lines[twins[index]]) : briefly(line));
    this.brief = isIr ? lines.map(shortened) : lines;
    this.spelledOut = new Set();
    this.layout = null;
    this.chooseTexts();
  }

  /** Wrapped lines are brief, but for those that were asked for and those that match the search. */
  chooseTexts() {
    const whole = new Set([...this.spelledOut, ...this.matches]);
    const texts = this.lines.map((line, index) => (this.wraps && !whole.has(index) ? this.brief[index] : line));
    if (texts.some((text, index) => text !== this.texts[index])) this.layout &&= "stale";
    this.texts = texts;
    this.measure();
  }

  spellOut(index) {
    this.spelledOut.add(index).add(this.twins[index]);
    this.chooseTexts();
  }

  toggleWrap() {
    press(this.wrapButton, (this.wraps = !this.wraps));
    this.chooseTexts();
  }

  /** The font has one width, so the height of every wrapped line is known without drawing it. */
  measure() {
    const { width, height } = this.probe.getBoundingClientRect();
    if (!width || !this.gutter) return;
    const columns = Math.max(12, Math.floor(this.scroller.clientWidth / (width / 50)) - this.gutter - 1);
    const layout = `${this.wraps && columns} ${height}`;
    if (layout !== this.layout) {
      const first = this.layout ? this.lineAt(this.scroller.scrollTop) : null;
      const isNewFont = first !== null && height !== this.lineHeight;
      const inView = isNewFont ? this.selectedRuns().find((index) => index >= first && this.rows.has(index)) : null;
      const overhang = first === null || isNewFont ? 0 : Math.min(height, this.scroller.scrollTop - this.tops[first]);
      Object.assign(this, { layout, lineHeight: height, tops: [0], wanted: this.wanted ?? inView });
      let widest = 0;
      for (const line of this.texts) {
        const count = this.wraps ? wrapped(line, columns).breaks.length + 1 : 1;
        if (!this.wraps) widest = Math.max(widest, widthOf(cropped(line)));
        this.tops.push(this.tops.at(-1) + count * height);
      }
      this.columns = columns;
      const sheetWidth = this.wraps ? "100%" : `${widest + this.gutter + 2}ch`;
      this.sheet.style.cssText = `height: ${this.tops.at(-1)}px; width: ${sheetWidth}; --gutter: ${this.gutter}ch`;
      if (first !== null) this.scroller.scrollTop = this.tops[first] + overhang;
      this.forgetRows();
      this.drawRuler();
    }
    if (this.wanted != null) this.reveal(this.wanted);
    this.paint();
  }

  lineAt(y) {
    let [low, high] = [0, Math.max(0, this.tops.length - 2)];
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      if (this.tops[middle] <= y) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  forgetRows() {
    this.rows.clear();
    fill(this.sheet);
  }

  /** Rows that stay in view are kept, so that text selected with the mouse stays selected. */
  paint() {
    if (!this.layout) return;
    const { scrollTop, clientHeight } = this.scroller;
    const first = Math.max(0, this.lineAt(scrollTop) - SPARE_LINES);
    const last = Math.min(this.lines.length - 1, this.lineAt(scrollTop + clientHeight) + SPARE_LINES);
    for (const [index, row] of this.rows) {
      if ((index < first || index > last) && this.rows.delete(index)) row.remove();
    }
    for (let index = last; index >= first; index--) {
      if (!this.rows.has(index)) {
        this.rows.set(index, this.sheet.insertBefore(this.row(index), this.rows.get(index + 1) ?? null));
      }
      const classes = [this.kinds[index], this.marks.get(index), index === this.cursor && "cursor"];
      this.rows.get(index).className = ["line", ...classes].filter(Boolean).join(" ");
    }
  }

  row(index) {
    const line = this.wraps ? wrapped(this.texts[index], this.columns) : { text: cropped(this.texts[index]) };
    const language = this.kinds[index] !== "heading" && this.language;
    const twin = this.texts[this.twins[index]];
    const changes = twin ? difference(line.text, this.wraps ? twin.trim() : twin) : [];
    const ranges = this.query ? occurrences(line.text, this.query) : changes;
    const [top, bottom] = [this.tops[index], this.tops[index + 1]];
    return h(
      "div",
      { "data-index": index, style: `top: ${top}px; height: ${bottom - top}px` },
      h("span.gutter", { "data-number": this.numbers ? this.numbers[index] || "" : index + 1 }),
      coloured(line, language, ranges, this.value?.lines.has(index) && this.value.name),
    );
  }

  click(event) {
    const row = event.target.closest(".line");
    const selected = this.element.getRootNode().getSelection?.() ?? getSelection();
    if (!row || (event.detail === 1 && selected.toString())) return;
    const index = Number(row.dataset.index);
    if (event.target.closest(".elision")) this.spellOut(index);
    else this.pick(index, event.target.closest(".value")?.textContent);
  }

  pick(index, valueName) {
    this.cursor = index;
    this.onPick(index, valueName);
    this.paint();
  }

  moveTo(index) {
    if (!this.lines.length) return;
    const isFirstMove = this.cursor < 0 && Math.abs(index) < 3;
    this.pick(isFirstMove ? this.lineAt(this.scroller.scrollTop) : clamp(index, 0, this.lines.length - 1));
    const { scrollTop, clientHeight } = this.scroller;
    this.scroller.scrollTop = clamp(scrollTop, this.tops[this.cursor + 1] - clientHeight, this.tops[this.cursor]);
  }

  goTo(index) {
    this.cursor = index;
    this.reveal(index);
  }

  reveal(index) {
    const { scrollTop, clientHeight } = this.scroller;
    this.wanted = this.layout && clientHeight ? null : index;
    if (this.wanted != null) return;
    if (this.tops[index] < scrollTop || this.tops[index + 1] > scrollTop + clientHeight * 0.8) {
      this.scroller.scrollTop = this.tops[index] - this.lineHeight * Math.floor(clientHeight / 5 / this.lineHeight);
    }
    this.paint();
  }

  /** `marks` maps a line to "selected", or to "related" for a weaker link. */
  mark(marks) {
    this.marks = marks;
    this.drawRuler();
    this.paint();
  }

  /** The first line of each run of selected lines. */
  selectedRuns() {
    const isSelected = (index) => this.marks.get(index) === "selected";
    return [...this.marks.keys()].filter((x) => isSelected(x) && !isSelected(x - 1)).sort((a, b) => a - b);
  }

  drawRuler() {
    const total = this.tops.at(-1);
    const runs = this.layout && total > this.scroller.clientHeight ? this.selectedRuns() : [];
    const places = new Set(runs.map((index) => Math.floor((100 * this.tops[index]) / total)));
    fill(this.ruler, [...places].map((percent) => h("i", { style: `top: ${percent}%` })));
  }

  follow(name, lines) {
    if (!name && !this.value) return;
    this.value = name ? { name, lines: new Set(lines) } : null;
    this.forgetRows();
    this.paint();
  }

  matching() {
    const found = [];
    if (this.query) this.lines.forEach((line, i) => line.toLowerCase().includes(this.query) && found.push(i));
    return found;
  }

  find(query) {
    this.query = query;
    this.matches = this.matching();
    this.search.count.textContent = query && "0";
    this.forgetRows();
    this.chooseTexts();
    if (query) this.step(1, -1);
    this.paint();
  }

  /** Goes to the next search match or, with no search, to the next selected lines. */
  step(direction, from = this.cursor) {
    const stops = this.query ? this.matches : this.selectedRuns();
    if (!stops.length) return;
    const next = direction > 0 ? stops.find((x) => x > from) : stops.findLast((x) => x < from);
    this.goTo(next ?? stops.at(direction > 0 ? 0 : -1));
    if (this.query) this.search.count.textContent = `${stops.indexOf(this.cursor) + 1}/${stops.length}`;
  }

  close() {
    this.resizing.disconnect();
  }
}
