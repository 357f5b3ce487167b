// The numbers that the selection gives: ours beside eager's. The kernel sends only a summary.

import { button, facts, fill, h, svgImage } from "../dom.js";
import { View } from "./view.js";

export class ValuesView extends View {
  static follows = "_selection";

  constructor(store, pane) {
    super(store, pane);
    this.picture = h("div.form.picture");
    this.note = h("div.note.details", { "aria-live": "polite" });
    this.body = h("div.column", {}, this.picture, this.note);
  }

  request() {
    const { handles, inputs } = this.store.selection;
    return ["value", [...handles], [...inputs]];
  }

  show({ facts: pairs, svg, nan, hasNans, isMadeUp }) {
    fill(this.picture, svgImage(svg, "A histogram and heat maps of the value"));
    const madeUp = isMadeUp && h("p.warning", {}, "⚠ These numbers come from made-up inputs. Give your own to explore().");
    const locate = nan && button("Select it", () => this.store.select("first NaN", nan, this));
    const origin = nan && h("p.error", {}, `The first NaN that reaches an output${isMadeUp ? " on those inputs" : ""} is in ${nan.name}. `, locate);
    fill(this.note, madeUp, facts(pairs), origin || (hasNans && h("p.quiet", {}, "These NaNs reach no output.")));
  }
}
