// Finds an SSA value's definition and uses in printed IR. Names repeat from one region to the
// next, and the printer's indentation tells which region a line is in.

import { indentOf } from "./line.js";

const END_OF_NAME = "(?![\\w.$-])";

function patternsFor(name) {
  const spelled = name.replace(/[.$]/g, "\\$&") + END_OF_NAME;
  const others = "(?:%[\\w.$:-]+, )*";
  return {
    mention: new RegExp(spelled),
    // MLIR's `%0, %1 = ...` and `%0:2 = ...`, and the aten stage's `%0 : f32[2], %1 : f32[2] = ...`.
    result: new RegExp(`^\\s*(?:${others}|%[^=(]*\\], )${spelled}(?::\\d+|, [^=(]*| : [^=(]*)? = `),
    // Of a block or a function, a loop's counter, or a value that a loop carries.
    argument: new RegExp(
      `${spelled}(?:: |(?:, %[\\w.$-]+)*\\) (?:in|=) | = )|^\\s*${spelled} : |^define .*${spelled}`,
    ),
  };
}

/** The line that defines the `name` seen on line `at`, and the lines that use it. */
export function definitionAndUses(lines, name, at) {
  const { mention, result, argument } = patternsFor(name);
  const defines = (line) => line.includes(name) && (result.test(line) || argument.test(line));
  let definition = at;
  for (let index = at, depth = Infinity; index >= 0; index--) {
    const line = lines[index];
    if (!line.trim()) continue;
    const isInScope = indentOf(line) <= depth;
    if (line.startsWith(" ")) depth = Math.min(depth, indentOf(line));
    if (defines(line) && (isInScope || !result.test(line))) {
      definition = index;
      break;
    }
  }
  const uses = [];
  const isResult = result.test(lines[definition]);
  let shadowedFrom = Infinity;
  for (let index = definition + 1; index < lines.length; index++) {
    const line = lines[index];
    if (!line.trim()) continue;
    const depth = indentOf(line);
    if (depth < shadowedFrom) shadowedFrom = Infinity;
    if (isResult && depth < indentOf(lines[definition]) && line.trim().startsWith("}")) break;
    if (defines(line)) {
      if (!isResult || depth <= indentOf(lines[definition])) break;
      shadowedFrom = Math.min(shadowedFrom, depth);
    } else if (shadowedFrom === Infinity && line.includes(name) && mention.test(line)) uses.push(index);
  }
  return { definition, uses };
}
