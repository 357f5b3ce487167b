// One half of the widget: a choice of view, that view's tools, and the view.

import { button, fill, h, menu, offer, press } from "./dom.js";
import { retraceButton } from "./status.js";
import { Subscription } from "./subscription.js";

export class Pane {
  store; position; getTheme;
  name; view;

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
    const handlers = { wait: () => this.wait(), show: (content) => this.show(content), fail: (error) => this.fail(error) };
    this.subscription = new Subscription(store, handlers, signal);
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
    const state = `${name} ${JSON.stringify(overview.stamp)} ${isStaged && this.stage} ${isThemed && this.theme}`;
    if (state !== this.state) this.refresh();
    this.state = state;
  }

  open(name) {
    this.closeView();
    const View = VIEWS[name][1];
    Object.assign(this, { name, view: new View(this.store, this) });
    if (View.follows) this.store.watch(View.follows, () => this.refresh(), this.view.signal);
    this.element.dataset.view = name;
    fill(this.tools, this.view.tools);
    fill(this.content, this.view.body);
  }

  refresh() {
    const { store, view } = this;
    this.subscription.stop();
    if (!store.overview.views.includes(this.name)) return this.fail(new Error(store.overview.excuse));
    view.prepare();
    return this.subscription.load(view.request());
  }

  wait() {
    this.tell("waiting", h("progress"), "Working…");
  }

  show(content) {
    if (content?.refusal) throw new Error(content.refusal);
    this.tell(null);
    this.view.show(content);
    this.isShown = true;
    this.view.mark(true);
  }

  fail(error) {
    const [{ store }, { message, details, isStale }] = [this, error];
    const canRetry = store.isLive && store.overview.views.includes(this.name);
    const traceback = details && h("details", {}, h("summary", {}, "Traceback"), h("pre", {}, details));
    const remedy = isStale ? retraceButton(store) : canRetry && button("Try again", () => this.refresh());
    this.tell("failed", h("pre.message", { role: "alert" }, message), traceback, remedy);
  }

  tell(kind, ...children) {
    this.element.setAttribute("aria-busy", String(kind === "waiting"));
    fill(this.notice, children).hidden = !kind;
    this.notice.className = `notice ${kind}`;
    this.content.inert = kind === "failed";
  }

  closeView() {
    this.subscription.stop();
    this.isShown = false;
    this.view?.close();
    this.view?.endings.abort();
  }

  close() {
    this.closeView();
    this.endings.abort();
  }
}
