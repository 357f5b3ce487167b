// One line of code: where it wraps, and its coloured pieces.

import { h } from "../dom.js";
import { tokenize } from "./syntax.js";

const LONGEST_LINE = 3000;
const HANGING_INDENT = 2; // as in .wrap::before
const WIDE_CHARACTERS = /[^\0-\u10ff\u2000-\u2bff]/g;

export const indentOf = (line) => line.search(/\S|$/);
export const cropped = (line) => (line.length > LONGEST_LINE ? `${line.slice(0, LONGEST_LINE)}…` : line);
export const widthOf = (text) => text.length + (text.match(WIDE_CHARACTERS)?.length ?? 0);

const OPERAND_TYPES = /(?<= = .* : )\(?(?:!|tensor<)[^%:]{12,}?(?= -> [^:{]*$)/;
const FEATURES = /"[-+][^" ]{100,}"/g;
const LONG_MIDDLE = /(?<=^\s*\S.{15,60}) .{50,} (?=.{20,})/;
const NARROW = 45; // columns, below which indentation is halved

/** Without the processor's list of features, and the types of operands, which were given where
 * those were defined. */
export function briefly(whole) {
  const line = whole.replace(FEATURES, "…");
  if (line.length > LONGEST_LINE || !line.includes(" -> ")) return line;
  return line.replace(OPERAND_TYPES, (types) => (types.split("(").length === types.split(")").length ? "…" : types));
}

/** Of a long line in a diff, only the part around what changed. */
export function aroundChange(line, twin) {
  if (line.length > 100 * LONGEST_LINE) return line;
  const [[start, end] = [0, line.length]] = difference(line, twin);
  const [before, after] = [line.slice(0, start), line.slice(end)].map((same) => same.replace(LONG_MIDDLE, " … "));
  return (before + line.slice(start, end) + after).replace(FEATURES, "…");
}

/** The line with at most a third of `columns` as indentation, and the offsets at which it breaks. */
export function wrapped(line, columns) {
  const indent = Math.floor(Math.min(indentOf(line) / (columns < NARROW ? 2 : 1), columns / 3));
  const text = cropped(line).trim();
  const breaks = [];
  let [start, room] = [0, columns - indent];
  while (widthOf(text.slice(start, start + room + 1)) > room) {
    let piece = text.slice(start, start + room);
    while (widthOf(piece) > room) piece = piece.slice(0, -1);
    const space = text.lastIndexOf(" ", start + piece.length) - start + 1;
    const mark = piece.search(/[(<,._][^(<,._]*$/) + 1;
    start += [space, mark].find((length) => length > room / 3) ?? piece.length;
    if (start < text.length) breaks.push(start);
    room = columns - indent - HANGING_INDENT;
  }
  return { text, indent, breaks };
}

/** The [start, end] of each occurrence of a query that is in lower case. */
export function occurrences(text, query) {
  const [lowered, found] = [text.toLowerCase(), []];
  for (let at = lowered.indexOf(query); at >= 0; at = lowered.indexOf(query, at + query.length)) {
    found.push([at, at + query.length]);
  }
  return found;
}

/** The one stretch of `text` that `other` lacks, unless they have little in common. */
export function difference(text, other) {
  const shortest = Math.min(text.length, other.length);
  let [head, tail] = [0, 0];
  while (head < shortest && text[head] === other[head]) head++;
  while (head + tail < shortest && text.at(-1 - tail) === other.at(-1 - tail)) tail++;
  return head + tail > shortest / 2 ? [[head, text.length - tail]] : [];
}

/** The `ranges` are marked, and so is the value named `followed`. */
export function coloured({ text, indent = 0, breaks = [] }, language, ranges, followed) {
  const cuts = [...new Set([...breaks, ...ranges.flat()])].sort((a, b) => a - b);
  const piece = (from, to) => {
    const isMatch = ranges.some(([start, end]) => start <= from && from < end);
    return [breaks.includes(from) && h("span.wrap"), isMatch ? h("mark", {}, text.slice(from, to)) : text.slice(from, to)];
  };
  // Some grammars tell an instruction from a label by its indentation, so that is tokenized too.
  let end = -indent;
  const spans = (language ? tokenize(" ".repeat(indent) + text, language) : [["plain", text]]).map(([kind, token]) => {
    const start = Math.max(0, end);
    end += token.length;
    const edges = [start, ...cuts.filter((cut) => start < cut && cut < end), Math.max(0, end)];
    const pieces = edges.slice(1).map((to, index) => edges[index] < to && piece(edges[index], to));
    return kind === "plain" ? pieces : h(`span.${kind}${token === followed ? ".followed" : ""}`, {}, pieces);
  });
  return h("span.code", { style: `margin-left: ${indent}ch` }, spans);
}
