// Keeps one of the kernel's documents on show, and asks for it again when the state outdates it.

export class Subscription {
  store; handlers; turn = 0; request; answer; askedAt;

  /** `handlers` has `wait()`, `show(content)` and `fail(error)`. */
  constructor(store, handlers, signal) {
    Object.assign(this, { store, handlers });
    store.watchVersions(() => this.answer && this.isOutdated(this.answer) && this.load(), signal);
    signal.addEventListener("abort", () => this.stop());
  }

  /** An answer can arrive ahead of the versions that it is for. That does not make it outdated. */
  isOutdated(answer) {
    return !this.store.isCurrent(answer) && this.askedAt !== this.store.epoch;
  }

  /** A null request shows a view that needs no document. */
  async load(request = this.request) {
    const { store, handlers } = this;
    const turn = ++this.turn;
    Object.assign(this, { request, answer: null, askedAt: store.epoch });
    let answer = request && store.peek(request);
    if (request && !answer) {
      handlers.wait();
      answer = await store.document(request).catch((error) => error);
      if (turn !== this.turn) return;
      if (this.isOutdated(answer)) return this.load();
    }
    this.answer = answer;
    const isKernelBehind = store.get("_versions").edit !== store.versions.edit;
    if (answer && isKernelBehind && !store.isCurrent(answer)) return handlers.wait();
    try {
      if (answer instanceof Error) throw answer;
      handlers.show(answer);
    } catch (error) {
      handlers.fail(error);
    }
  }

  stop() {
    this.turn++;
    this.answer = null;
  }
}
