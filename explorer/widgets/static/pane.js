// One half of the widget: a choice of view, that view's tools, and the view.

import { button, fill, h, menu, offer, press } from "./dom.js";

export class Pane {
  store; position; getTheme;
  name; view; viewEndings; turn = 0;

  /** The trait `panes` has a view's name for each pane; "ir:linalg" pins it to a stage. */
  constructor(store, position, getTheme) {
    Object.assign(this, { store, position, getTheme });
    this.endings = new AbortController();
    this.chooser = menu(`View in pane ${position + 1}`, (name) => this.choose(name));
    this.chooser.classList.add("chooser");
    this.pin = button("Pin", () => this.choose(this.pinned ? this.name : `${this.name}:${this.stage}`));
    this.pin.classList.add("pin");
    this.tools = h("span.tools");
    this.content = h("div.content");
    this.notice = h("div.notice", { hidden: true });
    this.element = h(
      "section.pane",
      { "aria-label": `Pane ${position + 1}` },
      h("div.row.bar", {}, this.chooser, this.pin, this.tools),
      h("div.stack", {}, this.content, this.notice),
    );
    const { signal } = this.endings;
    store.watch("panes stage _overview", () => this.update(), signal);
    store.watch("_selection", () => this.isShown && this.view.mark(store.origin !== this.view), signal);
    this.update();
  }

  get stage() {
    return this.pinned ?? this.store.get("stage");
  }

  get theme() {
    return this.getTheme();
  }

  choose(choice) {
    this.store.set("panes", this.store.get("panes").with(this.position, choice));
  }

  update() {
    const { overview } = this.store;
    const [name, pinned] = this.store.get("panes")[this.position]?.split(":") ?? [this.name];
    this.pinned = pinned;
    const offered = Object.keys(VIEWS).filter((each) => each === name || overview.views.includes(each));
    offer(this.chooser, offered.map((each) => [each, VIEWS[each][0], VIEWS[each][2]]), name);
    if (name !== this.name) this.open(name);
    const { isStaged, isThemed } = this.view.constructor;
    press(this.pin, pinned).hidden = !isStaged || overview.stages.length < 2;
    this.pin.textContent = pinned ? `Pinned: ${pinned}` : "Pin";
    const state = `${name} ${overview.revision} ${isStaged && this.stage} ${isThemed && this.theme}`;
    if (state !== this.state) this.refresh();
    this.state = state;
  }

  open(name) {
    this.closeView();
    const View = VIEWS[name][1];
    Object.assign(this, { name, view: new View(this.store, this), viewEndings: new AbortController() });
    if (View.follows) this.store.watch(View.follows, () => this.refresh(), this.viewEndings.signal);
    this.element.dataset.view = name;
    fill(this.tools, this.view.tools);
    fill(this.content, this.view.body);
  }

  async refresh() {
    const { store, view } = this;
    const turn = ++this.turn;
    try {
      if (!store.overview.views.includes(this.name)) throw new Error(store.overview.excuse);
      view.prepare?.();
      const request = view.request();
      let content = request && store.peek(request);
      if (request && !content) {
        this.element.setAttribute("aria-busy", "true");
        this.tell("waiting", h("progress"), "Working…");
        content = await store.document(request);
        if (turn !== this.turn) return;
      }
      if (content?.refusal) throw new Error(content.refusal);
      this.tell(null);
      view.show(content);
      this.isShown = true;
      view.mark(true);
    } catch (error) {
      if (turn !== this.turn) return;
      const canRetry = store.isLive && store.overview.views.includes(this.name);
      const details = error.details && h("details", {}, h("summary", {}, "Traceback"), h("pre", {}, error.details));
      this.tell("failed", h("pre.message", { role: "alert" }, error.message), details, canRetry && button("Try again", () => this.refresh()));
    }
    this.element.setAttribute("aria-busy", "false");
  }

  tell(kind, ...children) {
    fill(this.notice, children).hidden = !kind;
    this.notice.className = `notice ${kind}`;
    this.content.inert = kind === "failed";
  }

  closeView() {
    this.turn++;
    this.isShown = false;
    this.view?.close();
    this.viewEndings?.abort();
  }

  close() {
    this.closeView();
    this.endings.abort();
  }
}
