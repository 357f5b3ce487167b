// Numbers as text. An unknown number is a dash, never a zero.

function scaled(value, units) {
  if (value == null) return "–";
  const [size, unit] = units.find(([size]) => Math.abs(value) >= size) ?? units.at(-1);
  return `${Number((value / size).toPrecision(3))} ${unit}`.trim();
}

export const duration = (seconds) => scaled(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]]);
export const amount = (count) => scaled(count, [[1e12, "T"], [1e9, "G"], [1e6, "M"], [1e3, "k"], [1, ""]]);
export const byteSize = (bytes) => scaled(bytes, [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const signed = (number) => (number > 0 ? `+${number}` : String(number).replace("-", "−"));

/** The first few distinct items, and how many more there are. */
export function few(items, limit = 3) {
  const distinct = [...new Set(items)].filter(Boolean);
  const rest = distinct.length - limit;
  return distinct.slice(0, limit).join(", ") + (rest > 0 ? ` and ${rest} more` : "");
}

/** Without what every kernel's name starts with. What is left can still be searched for. */
export const shortKernelName = (name) => name.replace(/\w+\$async_/, "");

/** "batch_norm" for "aten._native_batch_norm_legit_no_training.default". */
export const shortOpName = (name) => (name.split(".")[1] ?? name).replace(/^_?native_|^_|_legit.*/g, "");

/** The options without those that are blank or empty. `false` is a choice, and stays. */
export function withoutBlanks(options) {
  const isChosen = (value) => value === false || (value && (typeof value !== "object" || Object.keys(value).length));
  return Object.fromEntries(Object.entries(options).filter(([, value]) => isChosen(value)));
}

/** The entries, with `value` for each of the keys, or without those keys if it is empty. */
export function withEntries(entries, keys, value) {
  if (keys.every((key) => (Object.hasOwn(entries, key) ? entries[key] : "") === value)) return entries;
  const others = Object.entries(entries).filter(([key]) => !keys.includes(key));
  return Object.fromEntries([...others, ...(value ? keys.map((key) => [key, value]) : [])]);
}

/** The groups, with the paths in the one that is named and in no other. */
export function withGroup(groups, paths, name) {
  if (Object.hasOwn(groups, name) && paths.every((path) => groups[name].includes(path))) return groups;
  const others = new Map(Object.entries(groups).map(([key, all]) => [key, all.filter((x) => !paths.includes(x))]));
  if (name) others.set(name, [...(others.get(name) ?? []), ...paths]);
  return Object.fromEntries([...others].filter(([, members]) => members.length));
}
