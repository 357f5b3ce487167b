// The fused kernels, with the user's ops in each and the time that it takes.

import { button, fill, h } from "../dom.js";
import { amount, byteSize, duration, few, plural, shortKernelName, shortOpName } from "../format.js";
import { Table, twoLines } from "../table.js";
import { View } from "./view.js";

export class KernelsView extends View {
  constructor(store, pane) {
    super(store, pane);
    this.table = new Table("Kernels", (kernel) => {
      store.select(shortKernelName(kernel.name), kernel, this);
      fill(this.boundary, kernel.boundary && [h("strong", {}, "Why it ends here: "), kernel.boundary]).hidden = !kernel.boundary;
    });
    this.boundary = h("div.note.boundary", { "aria-live": "polite", hidden: true });
    this.order = button("Slowest first", () => this.sort(!this.isSorted), { "aria-pressed": "false" });
    this.note = h("div.note", { "aria-live": "polite" });
    this.tools = [this.order];
    this.body = h("div.column", {}, this.table.element, this.boundary, this.note);
  }

  request() {
    return ["kernels"];
  }

  /** The kernels show at once, and their times when they have been measured. */
  async show(content) {
    this.content = content;
    this.boundary.hidden = true;
    this.profile = this.store.peek(["profile"]);
    this.sort(this.isSorted);
    const summary = `${plural(content.kernels.length, "kernel")} on ${content.device}.`;
    const onHost = content.fallbacks.length > 0 && ` On the host: ${few(content.fallbacks)}.`;
    fill(this.note, summary, onHost);
    if (!this.profile && !(this.store.isLive && this.store.overview.canProfile)) return;
    try {
      const profile = await this.store.document(["profile"]);
      if (content !== this.content) return;
      this.profile = profile;
      this.sort(this.isSorted);
      this.mark(true);
      const eager = profile.eager != null ? `; eager PyTorch takes ${duration(profile.eager)}` : "";
      fill(this.note, summary, ` A call takes ${duration(profile.seconds)}${eager}.`, onHost);
    } catch (error) {
      const again = button("Measure", () => this.show(content));
      if (content === this.content) fill(this.note, summary, ` No times: ${error.message} `, again);
    }
  }

  sort(isSorted) {
    this.isSorted = isSorted;
    this.order.setAttribute("aria-pressed", String(Boolean(isSorted)));
    this.order.disabled = !this.profile;
    const kernels = this.content.kernels.map((kernel, index) => ({ ...kernel, seconds: this.profile?.kernels[index] }));
    const total = kernels.reduce((sum, { seconds }) => sum + (seconds ?? 0), 0);
    if (isSorted) kernels.sort((a, b) => b.seconds - a.seconds);
    const contents = ({ handles, name }) => {
      const ops = this.store.opsOf(handles);
      const fused = few(ops.map((op) => shortOpName(op.name)), 4).replaceAll(", ", " + ");
      const places = few(ops.map((op) => op.module || op.place), 2);
      const words = shortKernelName(name).split(/(?<=_)/).map((word) => [word, h("wbr")]);
      return [h("div", {}, h("strong", {}, fused), places && ` in ${places}`), h("div.quiet.kernel.extra", {}, words)];
    };
    const share = ({ seconds }) => seconds != null && h("div.share", {}, h("i", { style: `width: ${(100 * seconds) / total}%` }));
    const work = ({ flops, bytes }) => twoLines(flops == null ? "–" : `${amount(flops)}${flops >= 1e3 ? "" : " "}FLOP`, byteSize(bytes));
    this.table.show(
      [
        ["#", ({ index }) => index, "number"],
        ["Fused ops", contents, "wide"],
        ["Work", work, "number extra"],
        ["Time", (kernel) => [duration(kernel.seconds), share(kernel)], "number"],
      ],
      kernels,
    );
    this.mark(false);
  }

  mark(reveal) {
    this.table.mark((kernel) => this.store.touches(kernel), reveal);
  }
}
