// The widget: a strip of stages, the panes and the status bar, in a shadow tree of their own.

import { button, clamp, fill, h, keys, menu, offer, press } from "./dom.js";
import { Pane } from "./pane.js";
import { alerts, statusBar } from "./status.js";
import { Store } from "./store.js";
import { run } from "./views/results.js";

const DARK_PREFERRED = "(prefers-color-scheme: dark)";

/** JupyterLab's theme, else VS Code's, else the system's. */
function surroundingTheme() {
  const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
  if (jpThemeLight) return jpThemeLight === "false" ? "dark" : "light";
  if (vscodeThemeKind) return vscodeThemeKind.includes("light") ? "light" : "dark";
  return matchMedia(DARK_PREFERRED).matches ? "dark" : "light";
}

function stageStrip(store) {
  const step = (direction) => {
    const { stages } = store.overview;
    const next = stages[stages.indexOf(store.get("stage")) + direction];
    if (next) store.set("stage", next);
    strip.querySelector("[aria-selected=true]").focus();
  };
  const onkeydown = keys({ ArrowLeft: () => step(-1), ArrowRight: () => step(1) });
  const strip = h("div.stages", { role: "tablist", "aria-label": "Stage", onkeydown });
  const show = () => {
    const { stages } = store.overview;
    if (String(stages) !== String([...strip.children].map((tab) => tab.textContent))) {
      fill(strip, stages.map((name) => button(name, () => store.set("stage", name), { role: "tab" })));
    }
    for (const tab of strip.children) {
      const isChosen = tab.textContent === store.get("stage");
      tab.setAttribute("aria-selected", isChosen);
      tab.tabIndex = isChosen ? 0 : -1;
    }
  };
  store.watch("stage _overview", show);
  show();
  return strip;
}

/** For a stage with several functions, such as the code of each dispatch. */
function functionMenu(store) {
  const element = menu("Function", (name) => store.set("function", name));
  element.classList.add("functions");
  element.hidden = true;
  let turn = 0;
  const show = async () => {
    const own = ++turn;
    const { functions = [] } = await store.document(["functions", store.get("stage")]).catch(() => ({}));
    if (own !== turn) return;
    const chosen = functions.some(([name]) => name === store.get("function")) ? store.get("function") : "";
    offer(element, [["", "Whole program"], ...functions.map(([name, title]) => [name, `@${title}`])], chosen);
    element.hidden = functions.length < 2 && !functions[0]?.[0].includes("dispatch");
  };
  store.watch("stage _overview", show);
  show();
  return element;
}

function runButton(store) {
  const element = button("", () => {
    const panes = store.get("panes");
    if (!panes.includes("results")) store.set("panes", panes.with(-1, "results"));
    run(store);
  });
  const show = () => {
    const edit = store.draft ? ` edited ${store.draft.stage}` : "";
    fill(element, `Run${edit}`, h("span.minor", {}, ` on ${store.get("device")}`));
    element.hidden = !store.isLive || !store.overview.canRun;
  };
  store.watch("device _overview _drafts", show);
  show();
  element.classList.add("primary");
  return element;
}

function splitter(panes) {
  let share = 50;
  const resize = (wanted) => {
    share = clamp(wanted, 15, 85);
    panes.style.setProperty("--share", `${share}%`);
    element.setAttribute("aria-valuenow", Math.round(share));
  };
  const element = h("div.splitter", {
    role: "separator",
    tabindex: 0,
    "aria-label": "Width of the first pane",
    "aria-valuenow": share,
    onkeydown: keys({ ArrowLeft: () => resize(share - 5), ArrowRight: () => resize(share + 5) }),
    onpointerdown: (event) => element.setPointerCapture(event.pointerId),
    onpointermove: (event) => {
      const { left, width } = panes.getBoundingClientRect();
      if (element.hasPointerCapture(event.pointerId)) resize((100 * (event.clientX - left)) / width);
    },
  });
  return element;
}

/** Where a frame is not allowed the whole screen, a popover at least fills the frame. */
function fullScreenButton(root, signal) {
  const isFull = () => root.matches(":fullscreen") || root.hasAttribute("popover");
  const element = button([h("span.corners"), h("span.minor", {}, "Full screen")], async () => {
    if (root.matches(":fullscreen")) await document.exitFullscreen();
    else if (isFull()) root.removeAttribute("popover");
    else {
      try {
        await root.requestFullscreen();
      } catch {
        root.popover = "manual";
        root.showPopover();
      }
    }
    press(element, isFull());
  });
  element.setAttribute("aria-label", "Full screen");
  document.addEventListener("fullscreenchange", () => press(element, isFull()), { signal });
  return press(element, false);
}

/** The picture beside the widget is for readers who have no kernel. */
function hideStill(store) {
  const still = `.explorer-still-${store.get("_still")}`;
  const style = h("style", {}, `${still}, .jp-OutputArea-child:has(${still}) { display: none !important; }`);
  document.head.append(style);
  store.endings.signal.addEventListener("abort", () => style.remove());
}

export function render({ model, el }) {
  const store = new Store(model);
  const { signal } = store.endings;
  const root = h("div.explorer", { tabindex: -1, onkeydown: keys({ Escape: () => store.select() }) });
  const theme = () => (store.get("theme") === "auto" ? surroundingTheme() : store.get("theme"));
  const area = h("div.panes");
  let panes = [];

  function arrange() {
    if (panes.length === store.get("panes").length) return;
    for (const pane of panes) pane.close();
    panes = store.get("panes").map((_, position) => new Pane(store, position, theme));
    fill(area, panes[0].element, panes[1] && [splitter(area), panes[1].element]);
  }

  const present = button("Present", () => store.set("presenting", !store.get("presenting")));
  const dark = button("Dark", () => {
    const other = theme() === "dark" ? "light" : "dark";
    store.set("theme", other === surroundingTheme() ? "auto" : other);
  });

  function restyle() {
    root.dataset.theme = theme();
    root.classList.toggle("presenting", store.get("presenting"));
    press(present, store.get("presenting"));
    press(dark, theme() === "dark");
    for (const pane of panes) pane.update();
  }

  const modes = h("span.row", {}, runButton(store), present, dark, fullScreenButton(root, signal));
  const header = !store.get("_is_part") && h("header.row.bar", {}, stageStrip(store), store.isLive && functionMenu(store), modes);
  fill(root, header, alerts(store), area, statusBar(store));
  // The attribute keeps JupyterLab's shortcuts, such as d d, from acting on keys pressed in here.
  const host = h("div.explorer-host", { "data-lm-suppress-shortcuts": "true", style: "height: 100%" });
  host.attachShadow({ mode: "open" }).append(h("style", {}, STYLE_SHEET), root);
  el.append(host);

  const themeChanges = new MutationObserver(restyle);
  themeChanges.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"] });
  matchMedia(DARK_PREFERRED).addEventListener("change", restyle, { signal });
  store.watch("theme presenting", restyle);
  store.watch("panes", arrange);
  arrange();
  restyle();
  if (store.isLive) hideStill(store);

  return () => {
    themeChanges.disconnect();
    for (const pane of panes) pane.close();
    store.close();
    host.remove();
  };
}
