// Builds elements. Children are always added as text or nodes, so no name can become markup.

export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function button(text, onclick, attributes = {}) {
  return h("button", { type: "button", onclick, ...attributes }, text);
}

export function press(element, isPressed) {
  element.setAttribute("aria-pressed", String(Boolean(isPressed)));
  return element;
}

export function menu(label, onChoose) {
  return h("select", { "aria-label": label, onchange: (event) => onChoose(event.target.value) });
}

/** `options` are [value, text] pairs. An unchanged list is left alone, since it may be open. */
/** An option is its value, its text and perhaps a heading. */
export function offer(select, options, chosen) {
  const key = JSON.stringify(options);
  const under = (heading) => options.filter((each) => each[2] === heading).map(([value, text]) => h("option", { value }, text));
  const group = (label) => (label ? h("optgroup", { label }, under(label)) : under(label));
  if (select.offered !== key) fill(select, ...[...new Set(options.map((each) => each[2]))].map(group));
  select.offered = key;
  select.value = chosen;
  return select;
}

/** As an image, so that nothing in it can act on the page. */
export function svgImage(svg, alt) {
  return h("img", { alt, src: `data:image/svg+xml,${encodeURIComponent(svg)}` });
}

export function field(label, control) {
  return h("label.field", {}, h("span", {}, label), control);
}

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return h("dl.facts", {}, known.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

/** A search box. `onStep` gets +1 or -1, from Enter, Shift+Enter and the two buttons. */
export function searchBox(onSearch, onStep) {
  const input = h("input", {
    type: "search",
    placeholder: "Search",
    "aria-label": "Search",
    oninput: () => onSearch(input.value.toLowerCase()),
    onkeydown: (event) => event.key === "Enter" && onStep?.(event.shiftKey ? -1 : 1),
  });
  const count = h("span.count", { "aria-live": "polite" });
  const steps = onStep && [
    button("↑", () => onStep(-1), { "aria-label": "Previous match", class: "small minor" }),
    button("↓", () => onStep(1), { "aria-label": "Next match", class: "small minor" }),
  ];
  return { input, count, element: h("span.search", {}, input, count, steps) };
}

export function copyButton(getText, label = "Copy") {
  const element = button(label, async () => {
    const text = await getText();
    if (text == null) return;
    element.textContent = (await copy(text, element)) ? "Copied" : "Blocked";
    setTimeout(() => (element.textContent = label), 1500);
  });
  element.classList.add("minor");
  return element;
}

async function copy(text, beside) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A hub on plain HTTP has no clipboard API.
    const area = h("textarea.hidden-text", {}, text);
    beside.after(area);
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    beside.focus();
    return copied;
  }
}

export function download(name, bytes, type) {
  const href = URL.createObjectURL(new Blob([bytes], { type }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Runs the handler of a key, if it has one, and keeps the key from the notebook. */
export function keys(handlers) {
  return (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(handlers, event.key)) return;
    const isTyping = event.target.matches("input, textarea, select");
    if (isTyping || (event.target.matches("button") && ["Enter", " "].includes(event.key))) return;
    event.preventDefault();
    event.stopPropagation();
    handlers[event.key](event);
  };
}

/** Scrolls one box only. `scrollIntoView` would move the whole notebook too. */
export function scrollTo(box, element) {
  const [outer, inner] = [box.getBoundingClientRect(), element.getBoundingClientRect()];
  if (inner.top < outer.top + inner.height || inner.bottom > outer.bottom) {
    box.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
  }
}

/** In a textarea. Lines count from 1. */
export function selectLine(editor, number) {
  const lines = editor.value.split("\n");
  const start = lines.slice(0, number - 1).reduce((sum, line) => sum + line.length + 1, 0);
  editor.setSelectionRange(start, start + (lines[number - 1]?.length ?? 0));
  editor.scrollTo(0, (editor.scrollHeight * (number - 3)) / lines.length);
}

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
