// The fused kernels, with the user's ops in each, its time, and eager's time for the same ops.

import { button, fill, h, press, svgImage } from "../dom.js";
import { amount, byteSize, duration, few, plural, shortKernelName, shortOpName } from "../format.js";
import { Subscription } from "../subscription.js";
import { Table, twoLines } from "../table.js";
import { View } from "./view.js";

const breakable = (name) => name.split(/(?<=_)/).map((word) => [word, h("wbr")]);

export class KernelsView extends View {
  constructor(store, pane) {
    super(store, pane);
    this.table = new Table("Kernels", (kernel) => {
      store.select(shortKernelName(kernel.name), kernel, this);
      fill(this.boundary, kernel.boundary && [h("strong", {}, "Why it ends here: "), kernel.boundary]).hidden = !kernel.boundary;
    });
    this.boundary = h("div.note.boundary", { "aria-live": "polite", hidden: true });
    this.order = button("Slowest first", () => this.list(!this.isSorted), { "aria-pressed": "false" });
    this.switches = h("div.row.bar.switches", { role: "group", "aria-label": "Optimizations", hidden: true });
    this.opener = button("Optimizations", () => press(this.opener, !(this.switches.hidden = !this.switches.hidden)));
    this.note = h("div.note", { "aria-live": "polite" });
    this.tools = [store.isLive && press(this.opener, false), this.order];
    this.picture = h("div.form.picture", { hidden: true });
    this.body = h("div.column", {}, this.switches, this.table.element, this.picture, this.boundary, this.note);
    const measure = () => button("Measure", () => this.times.load(), { class: "link" });
    const handlers = {
      wait: () => this.showTimes(null, " Measuring…"),
      show: (profile) => this.showTimes(profile),
      fail: (error) => this.showTimes(null, [` No times: ${error.message} `, measure()]),
    };
    this.times = new Subscription(store, handlers, this.signal);
    const plotting = {
      wait: () => fill(this.picture, h("p.quiet", {}, "Measuring…")),
      show: ({ svg }) => fill(this.picture, svgImage(svg, "Each kernel's rate against its FLOPs per byte, under the device's roofs")),
      fail: (error) => fill(this.picture, h("p.error", { role: "alert" }, error.message)),
    };
    this.roofline = new Subscription(store, plotting, this.signal);
    this.plotter = button("Roofline", () => this.plot(this.picture.hidden), { class: "link" });
  }

  prepare() {
    this.times.stop();
    this.roofline.stop();
  }

  request() {
    return ["kernels"];
  }

  /** The kernels show at once, and their times when they have been measured. */
  show(content) {
    const { store } = this;
    this.content = content;
    this.boundary.hidden = true;
    this.showSwitches(content.optimizations);
    const hasTimes = store.isLive ? store.overview.canProfile : store.peek(["profile"]);
    this.times.load(hasTimes ? ["profile"] : null);
    this.plot(!this.picture.hidden && Boolean(hasTimes));
  }

  /** The roofline takes the table's place. */
  plot(isShown) {
    [this.picture.hidden, this.table.element.hidden] = [!isShown, isShown];
    this.plotter.textContent = isShown ? "Table" : "Roofline";
    if (!isShown) return this.roofline.stop();
    this.boundary.hidden = true;
    this.roofline.load(["roofline"]);
  }

  /** A cleared box is a name in `disable=`. */
  showSwitches(names) {
    const { store } = this;
    const toggle = (name, isOn) => store.set("disable", [...store.get("disable").filter((x) => x !== name), ...(isOn ? [] : [name])]);
    const box = (name) => h("input", { type: "checkbox", name, checked: !store.get("disable").includes(name), onchange: (event) => toggle(name, event.target.checked) });
    const focused = this.switches.querySelector(":focus")?.name;
    fill(this.switches, names.map((name) => h("label.field", {}, box(name), name)), !names.length && "None of our graph passes changed this program.");
    [...this.switches.querySelectorAll("input")].find(({ name }) => name === focused)?.focus({ preventScroll: true });
  }

  showTimes(profile, remark) {
    const { kernels, device, fallbacks } = this.content;
    this.profile = profile;
    this.list(this.isSorted);
    const eager = profile?.eager != null ? `; eager PyTorch takes ${duration(profile.eager)}` : "";
    const call = profile && ` A call takes ${duration(profile.seconds)}${eager}.`;
    const onHost = fallbacks.length > 0 && ` On the host: ${few(fallbacks)}.`;
    const plotter = this.store.isLive && (profile || !this.picture.hidden) && [" ", this.plotter];
    fill(this.note, `${plural(kernels.length, "kernel")} on ${device}.`, call, onHost, remark, plotter);
  }

  list(isSorted) {
    this.isSorted = isSorted;
    press(this.order, isSorted).disabled = !this.profile;
    const kernels = this.content.kernels.map((kernel, index) => ({ ...kernel, ...this.profile?.kernels[index] }));
    const total = kernels.reduce((sum, { seconds }) => sum + (seconds ?? 0), 0);
    if (isSorted) kernels.sort((a, b) => (b.seconds ?? 0) - (a.seconds ?? 0));
    const contents = ({ named, name }) => {
      const ops = this.store.opsOf(named);
      const fused = few(ops.map((op) => shortOpName(op.name)), 4).replaceAll(", ", " + ");
      const places = few(ops.map((op) => op.module || op.place), 2);
      return [h("div", {}, fused ? h("strong", {}, breakable(fused)) : "Linked to no op", places && ` in ${places}`), h("div.quiet.kernel", {}, breakable(shortKernelName(name)))];
    };
    const share = ({ seconds }) => seconds != null && h("div.share", {}, h("i", { style: `width: ${(100 * seconds) / total}%` }));
    const work = ({ flops, bytes }) => twoLines(flops == null ? "–" : `${amount(flops)}${flops >= 1e3 ? "" : " "}FLOP`, byteSize(bytes));
    this.table.show(
      [
        ["#", ({ index }) => index, "number"],
        ["Fused ops", contents, "wide"],
        ["Work", work, "number extra"],
        ["Time", (kernel) => [duration(kernel.seconds), share(kernel)], "number"],
        ...(this.profile?.eager != null ? [["Eager", ({ eager }) => duration(eager), "number quiet"]] : []),
      ],
      kernels,
    );
    this.mark(false);
  }

  mark(reveal) {
    this.table.mark((kernel) => this.store.touches(kernel), reveal);
  }
}
