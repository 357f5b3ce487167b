// Pans and zooms a picture.

import { clamp, fill, h } from "./dom.js";

const MARGIN = 10;
const DRAG_THRESHOLD = 4;

export class Viewport {
  x = 0; y = 0; scale = 1; width; height; isUntouched = true;

  /** `smallestScale()` is the least zoom at which a picture is first shown or a node revealed. */
  constructor(attributes, smallestScale, onResize) {
    this.smallestScale = smallestScale;
    this.canvas = h("div.canvas");
    this.element = h("div.viewport", attributes, this.canvas);
    this.element.addEventListener("pointerdown", (event) => this.drag(event));
    this.element.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    this.resizing = new ResizeObserver(() => (onResize(), this.settle()));
    this.resizing.observe(this.element);
  }

  show(svg) {
    const { width, height } = svg.viewBox.baseVal;
    Object.assign(this, { width, height });
    svg.setAttribute("width", width);
    svg.setAttribute("height", height);
    fill(this.canvas, svg);
    this.settle();
  }

  /** Until the user moves the picture, it follows the size of the pane. */
  settle() {
    if (!this.width || !this.element.clientWidth) return;
    const { followed } = this;
    if (this.isUntouched) this.fit(this.smallestScale());
    if (followed?.isConnected) this.reveal(followed);
  }

  fit(smallest = 0) {
    const { clientWidth, clientHeight } = this.element;
    const whole = Math.min((clientWidth - 2 * MARGIN) / this.width, (clientHeight - 2 * MARGIN) / this.height);
    const scale = Math.max(Math.min(whole, 1.5), smallest, 0.01);
    const centred = (room, size) => (room - size * scale) / 2;
    const x = centred(clientWidth, this.width);
    const isTall = this.height > this.width;
    this.place(isTall ? x : Math.max(MARGIN, x), Math.max(MARGIN, centred(clientHeight, this.height)), scale);
    this.isUntouched = smallest > 0;
  }

  place(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale, isUntouched: false, followed: null });
    this.canvas.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }

  pan(dx, dy) {
    this.place(this.x + dx, this.y + dy);
  }

  zoom(factor, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2) {
    const ratio = clamp(this.scale * factor, 0.01, 8) / this.scale;
    this.place(x - (x - this.x) * ratio, y - (y - this.y) * ratio, this.scale * ratio);
  }

  /** Brings an element into view, by as little movement as will do. It stays in view as the pane
   * changes size, until the user moves the picture. */
  reveal(element) {
    const outer = this.element.getBoundingClientRect();
    this.followed = element;
    if (!outer.width || !element.isConnected) return;
    if (this.scale < this.smallestScale()) this.zoom(this.smallestScale() / this.scale);
    const inner = element.getBoundingClientRect();
    const shift = (low, high, start, end) => {
      if (start >= low && end <= high) return 0;
      return end - start > high - low ? low + MARGIN - start : (low + high - start - end) / 2;
    };
    const dx = shift(outer.left, outer.right, inner.left, inner.right);
    const dy = shift(outer.top, outer.bottom, inner.top, inner.bottom);
    if (dx || dy) this.pan(dx, dy);
    this.followed = element;
  }

  drag(down) {
    if (down.button !== 0) return;
    const ending = new AbortController();
    const { x, y } = this;
    this.wasDragged = false;
    const move = (event) => {
      const [dx, dy] = [event.clientX - down.clientX, event.clientY - down.clientY];
      this.wasDragged ||= Math.hypot(dx, dy) > DRAG_THRESHOLD;
      if (this.wasDragged) this.place(x + dx, y + dy);
    };
    window.addEventListener("pointermove", move, ending);
    for (const name of ["pointerup", "pointercancel"]) window.addEventListener(name, () => ending.abort(), ending);
  }

  /** Until the picture has the focus, the wheel scrolls the notebook as it does elsewhere. */
  wheel(event) {
    const isPinch = event.ctrlKey || event.metaKey;
    if (!isPinch && !this.element.matches(":focus-within")) return;
    event.preventDefault();
    const { left, top } = this.element.getBoundingClientRect();
    if (isPinch) this.zoom(Math.exp(-clamp(event.deltaY, -25, 25) / 100), event.clientX - left, event.clientY - top);
    else this.pan(-event.deltaX, -event.deltaY);
  }

  close() {
    this.resizing.disconnect();
  }
}
