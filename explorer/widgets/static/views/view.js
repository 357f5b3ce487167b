// What a pane needs of the thing that it shows.

export class View {
  /** Traits whose changes call for `request` and `show` again. */
  static follows = "";
  /** Whether it shows the stage that is chosen in the strip. */
  static isStaged = false;
  /** Whether its document depends on the theme. */
  static isThemed = false;

  tools = [];
  body = null;
  endings = new AbortController();
  /** Aborts when the pane closes the view. */
  signal = this.endings.signal;

  constructor(store, pane) {
    this.store = store;
    this.pane = pane;
  }

  /** Called before each request. */
  prepare() {}

  /** The document to show, if the view needs one. */
  request() {
    return null;
  }

  show() {}

  /** Marks the selection. With `reveal`, also scrolls to it. */
  mark() {}

  close() {}
}
