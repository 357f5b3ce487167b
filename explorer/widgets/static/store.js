// The widget's state, and its only door to the kernel.
//
// A selection is a set of debug handles (recorded ops) and of input positions. Every document says
// which of them each of its lines, nodes or rows stands for, so linking needs no kernel.

const KERNEL_IS_GONE = "The kernel is gone. Run the cell again.";
const POLL_MILLISECONDS = 400;

export class Store {
  constructor(model) {
    this.model = model;
    this.isLive = !model.isOffline;
    this.endings = new AbortController();
    this.waiting = new Map();
    this.memory = new Map();
    this.prefix = Math.random().toString(36).slice(2);
    this.asked = 0;
    this.mayLackTraits = false;
    this.origin = null; // the view in which the present selection was made
    this.readSelection();
    this.watch("_selection", () => this.readSelection());
    this.listen("msg:custom", (reply, buffers) => this.receive(reply, buffers));
  }

  get(name) {
    return this.model.get(name);
  }

  set(name, value) {
    this.model.set(name, value);
    this.model.save_changes();
  }

  watch(names, callback, signal) {
    for (const name of names.split(" ")) this.listen(`change:${name}`, callback, signal);
  }

  listen(event, callback, signal = this.endings.signal) {
    const handler = (...values) => callback(...values);
    this.model.on(event, handler);
    signal.addEventListener("abort", () => this.model.off(event, handler));
  }

  /** What a view keeps while its pane shows something else. */
  kept(key, initial) {
    if (!this.memory.has(key)) this.memory.set(key, initial);
    return this.memory.get(key);
  }

  get overview() {
    return this.get("_overview");
  }

  /** Those that have arrived, and promises of the others. Another program starts afresh, so that
   * no view waits for a compile that it no longer needs. */
  get documents() {
    const { stamp, documents } = this.overview;
    if (this.documentsStamp !== JSON.stringify(stamp)) {
      this.documentsStamp = JSON.stringify(stamp);
      this.documentCache = new Map(documents.map(([request, content]) => [JSON.stringify(request), content]));
    }
    return this.documentCache;
  }

  /** The version of each part of the state. An edit counts before a busy kernel has heard of it. */
  get versions() {
    return { ...this.get("_versions"), edit: this.draft?.id ?? "" };
  }

  /** Whether a document, a result or an error was made for the present state. */
  isCurrent({ stamp = {} }) {
    const { versions } = this;
    return Object.entries(stamp).every(([part, version]) => versions[part] === version);
  }

  /** Changes whenever the state does, here or in the kernel. */
  get epoch() {
    return JSON.stringify([this.get("_versions"), this.draft?.id]);
  }

  watchVersions(callback, signal) {
    this.watch("_versions _drafts", callback, signal);
  }

  /** The edit that Run honours: the latest of those made to this trace, device and level. */
  get draft() {
    return this.get("_drafts").findLast(({ basis }) => this.overview.bases.includes(basis));
  }

  /** The author's changes to the figure, as options of `draw()`. Every pane shows the same. */
  get edits() {
    return this.get("_edits").at(-1);
  }

  undoEdit() {
    if (this.get("_edits").length > 1) this.set("_edits", this.get("_edits").slice(0, -1));
  }

  readSelection() {
    const { label = "", handles = [], inputs = [] } = this.get("_selection") ?? {};
    this.selection = { label, handles: new Set(handles), inputs: new Set(inputs) };
  }

  select(label, link, origin) {
    const handles = link?.selects ?? link?.handles ?? [];
    const inputs = link?.inputs ?? [];
    this.origin = origin;
    this.set("_selection", handles.length || inputs.length ? { label, handles, inputs } : null);
    this.origin = null;
  }

  /** Inputs are selected along with the ops that use them. */
  selectInputs(inputs, origin) {
    const parameters = inputs.map((index) => this.overview.parameters[index]);
    const label = parameters.map(({ name }) => name).join(", ");
    this.select(label, { inputs, handles: parameters.flatMap(({ handles }) => handles) }, origin);
  }

  /** Whether some of what `link` stands for is selected. */
  touches(link) {
    const { handles, inputs } = this.selection;
    return Boolean(link?.handles?.some((x) => handles.has(x)) || link?.inputs?.some((x) => inputs.has(x)));
  }

  /** Whether all of the ops that `link` stands for are selected. */
  covers(link) {
    return link?.handles?.length > 0 && link.handles.every((x) => this.selection.handles.has(x));
  }

  opsOf(handles) {
    return [...handles].map((handle) => this.overview.ops[handle]).filter(Boolean);
  }

  /** The document if it is here already. A request is its kind, then its arguments. */
  peek(request) {
    const known = this.documents.get(JSON.stringify(request));
    return known && !(known instanceof Promise) && this.isCurrent(known) ? known : undefined;
  }

  async document(request) {
    const [key, documents] = [JSON.stringify(request), this.documents];
    if (!(documents.get(key) instanceof Promise || this.peek(request))) documents.set(key, this.ask("GetDocument", request));
    try {
      const content = await documents.get(key);
      documents.set(key, content);
      return content;
    } catch (error) {
      documents.delete(key);
      throw error;
    }
  }

  ask(action, ...values) {
    if (!this.isLive) return Promise.reject(new Error("This needs a notebook: it is not in the saved page."));
    if (this.model.comm_live === false) return Promise.reject(new Error(KERNEL_IS_GONE));
    const id = `${this.prefix}-${this.asked++}`;
    return new Promise((resolve, reject) => {
      this.waiting.set(id, { resolve, reject });
      try {
        this.model.send({ id, action, values, awaited: [...this.waiting.keys()] });
        this.pollSoon();
      } catch {
        this.waiting.delete(id);
        reject(new Error(KERNEL_IS_GONE));
      }
    });
  }

  /** Colab drops what the kernel sends by itself, so a reply that is late is asked for again.
   *  One poll at a time, since a kernel that is busy would only pile them up. */
  pollSoon() {
    this.poll ??= setTimeout(() => {
      const id = `${this.prefix}-poll`;
      const isWanted = this.waiting.size > 0 || this.mayLackTraits;
      this.mayLackTraits = false;
      if (!isWanted || this.endings.signal.aborted || this.model.comm_live === false) this.poll = null;
      else this.model.send({ id, awaited: [...this.waiting.keys()] });
    }, POLL_MILLISECONDS);
  }

  /** For an action that has no place of its own to show an error in. */
  act(action, ...values) {
    return this.ask(action, ...values).catch((error) => this.report(error));
  }

  /** Traces the model again as it is now, on the same inputs. */
  retrace() {
    const { inputs, mode } = this.overview;
    return this.act("Retrace", inputs.map(({ shape, dtype }) => [shape, dtype]), mode ?? "");
  }

  report(error) {
    if (!error.isCancellation) this.set("_problem", { message: error.message, details: error.details });
  }

  receive({ id, result, error }, buffers) {
    if (id === `${this.prefix}-poll`) {
      this.poll = null;
      this.pollSoon();
    }
    const waiter = this.waiting.get(id);
    if (this.waiting.delete(id)) this.mayLackTraits = true; // a reply can get through where they did not
    if (error) waiter?.reject(Object.assign(new Error(error.message), error));
    else waiter?.resolve(buffers?.length ? { ...result, bytes: buffers[0] } : result);
  }

  close() {
    this.endings.abort();
  }
}

/** Stands in for the kernel's model in a saved page. */
export function offlineModel(state) {
  const handlers = new Map();
  const of = (event) => handlers.get(event) ?? handlers.set(event, new Set()).get(event);
  return {
    isOffline: true,
    get: (name) => state[name],
    set(name, value) {
      if (JSON.stringify(state[name]) === JSON.stringify(value)) return;
      state[name] = value;
      for (const handler of new Set(of(`change:${name}`))) handler();
    },
    on: (event, handler) => of(event).add(handler),
    off: (event, handler) => of(event).delete(handler),
    save_changes() {},
  };
}
