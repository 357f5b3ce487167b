// Splits one line into coloured tokens. Lines are coloured only as they scroll into view.

const STRING = /"(?:[^"\\]|\\.)*"/;
const NUMBER = /-?\b(?:0x[\da-fA-F]+|\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)/;
export const VALUE = /%[\w.$-]+/;

const MLIR_TOKENS = {
  comment: /\/\/.*/,
  string: STRING,
  elision: /…/,
  attribute: /(?<=[{,] ?)[a-z_][\w.]*(?= = )/,
  value: VALUE,
  symbol: /[@^#][\w.$]+/,
  type: /![\w.]+|\b(?:tensor|memref|vector|index|(?:[su]?i|b?f)\d+)\b|(?<=<)(?:[\d?]+x)+\w*/,
  op: /\b[a-z_]\w*(?:\.\w+)+|\b(?:return|module)\b/,
  number: NUMBER,
  plain: /\w+/,
};

const GRAMMARS = {
  mlir: MLIR_TOKENS,
  aten: {
    comment: /#.*|\/\/.*/,
    keyword: /^(?:JIT Graph|MLIR|Parameter names|Input\/Output Alias Mapping|In Mark Step):/,
    string: STRING,
    elision: /…/,
    value: VALUE,
    type: /\b(?:bool|[a-z]+\d+)\[[^\]]*\]|![\w.]+/,
    op: /\b\w+::[\w.]+|\b[a-z_]\w*(?:\.\w+)+|\b(?:return|graph)\b/,
    number: NUMBER,
    plain: /\w+/,
  },
  onnx: {
    string: STRING,
    keyword: /(?<=^\s*)initializer\b/,
    op: /(?<== )[A-Za-z][\w.]*(?= [<(])/,
    attribute: /(?<=<|, )\w+(?= = )/,
    type: /\b(?:b?float\w*|double|u?int\d+|bool|string)\b(?:\[[^\]]*\])?/,
    number: NUMBER,
    plain: /\w+/,
  },
  llvm: {
    comment: /;.*/,
    string: STRING,
    op: /(?<=^\s+(?:%[\w.$-]+ = )?(?:tail )?)(?!tail )[a-z]\w*|^(?:define|declare|attributes)\b/,
    value: VALUE,
    symbol: /[@!#][\w.$]+|^[\w.]+:/,
    type: /\b(?:i\d+|half|bfloat|float|double|ptr|void|label)\b/,
    number: NUMBER,
    plain: /\w+/,
  },
  asm: {
    comment: /(?:#\s|\/\/).*/,
    string: STRING,
    symbol: /^[\w.$]+:|\.L[\w.$]+/,
    keyword: /(?<=^\s+)\.\w+/,
    op: /(?<=^\s+)[a-z][\w.]*/,
    type: /%\w+/,
    number: NUMBER,
    plain: /\w+/,
  },
  python: {
    comment: /#.*/,
    string: /"""[^]*?(?:"""|$)|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/,
    keyword:
      /\b(?:def|class|return|if|elif|else|for|while|in|is|not|and|or|with|as|import|from|lambda|try|except|finally|raise|assert|yield|None|True|False)\b/,
    symbol: /(?<=\b(?:def|class) )\w+|^\s*@[\w.]+/,
    number: NUMBER,
    plain: /\w+/,
  },
};

GRAMMARS.ptx = { ...GRAMMARS.asm, op: /(?<=^\s+(?:@\S+ +)?)[a-z][\w.]*/ };
GRAMMARS.amdgpu = { ...GRAMMARS.asm, comment: /;.*/, type: /\b[sv](?:\d+\b|\[\d+:\d+\])/ };
GRAMMARS.metal = {
  keyword: /\b(?:kernel|void|constant|device|threadgroup|for|if|else|return|break|continue)\b/,
  type: /\b(?:bool|u?(?:char|short|int|long)|half|float)[234]?\b/,
  number: NUMBER,
  plain: /\w+/,
};

const PATTERNS = Object.fromEntries(
  Object.entries(GRAMMARS).map(([language, grammar]) => [
    language,
    new RegExp(Object.entries(grammar).map(([kind, { source }]) => `(?<${kind}>${source})`).join("|"), "g"),
  ]),
);

/** [kind, text] pairs that add up to the line. */
export function tokenize(line, language) {
  const tokens = [];
  let end = 0;
  for (const match of line.matchAll(PATTERNS[language] ?? PATTERNS.mlir)) {
    if (match.groups.plain) continue;
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    tokens.push(["plain", line.slice(end, match.index)], [kind, match[0]]);
    end = match.index + match[0].length;
  }
  return [...tokens, ["plain", line.slice(end)]].filter(([, text]) => text);
}
