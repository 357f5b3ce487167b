// The graph before a pass, beside the graph after it.

import { fill, h, svgImage } from "../dom.js";

export class Comparison {
  element = h("div.form.comparison", { hidden: true });
  turn = 0;

  /** `asked` is the kernel's promise of the two pictures. */
  async show(name, asked) {
    const turn = ++this.turn;
    fill(this.element, "Working…");
    const picture = (svg, index) => {
      const caption = `${index ? "After" : "Before"} ${name}`;
      return h("figure", {}, h("figcaption.quiet", {}, caption), svgImage(svg, caption));
    };
    const content = await asked.then(
      ({ svgs }) => svgs.map(picture),
      (error) => h("pre.error", { role: "alert" }, error.message),
    );
    if (turn === this.turn) fill(this.element, content);
  }
}
