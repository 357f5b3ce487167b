import assert from "node:assert/strict";
import { test } from "node:test";

import { amount, byteSize, duration, few, shortOpName, withEntries, withGroup } from "../../../explorer/widgets/static/format.js";
import { explain } from "../../../explorer/widgets/static/code/glossary.js";
import { briefly, difference, occurrences, widthOf, wrapped } from "../../../explorer/widgets/static/code/line.js";
import { tokenize } from "../../../explorer/widgets/static/code/syntax.js";
import { definitionAndUses } from "../../../explorer/widgets/static/code/def_use.js";

const CALL = "  %1 = torch.aten.mm %x, %w : !torch.vtensor<[2,3],f32>, !torch.vtensor<[3,4],f32> -> !torch.vtensor<[2,4],f32>";

test("a number has three digits and a unit, and an unknown one is no zero", () => {
  assert.deepEqual([duration(0.0012345), amount(2.5e9), byteSize(999)], ["1.23 ms", "2.5 G", "999 B"]);
  assert.deepEqual([duration(0), duration(null)], ["0 ns", "–"]);
});

test("a list is cut after its first distinct items", () => {
  assert.equal(few(["a", "b", "a", "", "c", "d", "e"]), "a, b, c and 2 more");
  assert.equal(shortOpName("aten._native_batch_norm_legit_no_training.default"), "batch_norm");
});

test("tokens add up to their line in every language", () => {
  for (const language of ["mlir", "aten", "llvm", "asm", "python"]) {
    for (const line of [CALL, "", '"unclosed', "\tvfmadd231ps %zmm0, %zmm1 # 名前"]) {
      assert.equal(tokenize(line, language).map(([, text]) => text).join(""), line);
    }
  }
});

test("what looks like code in a string or a comment is not coloured as code", () => {
  const kinds = tokenize('%a = x.y "%b // c" // %d', "mlir").filter(([kind]) => kind !== "plain");
  assert.deepEqual(kinds, [["value", "%a"], ["op", "x.y"], ["string", '"%b // c"'], ["comment", "// %d"]]);
});

test("no piece of a wrapped line is wider than its room", () => {
  for (const line of [CALL, "名前".repeat(40), "x".repeat(200)]) {
    for (let columns = 12; columns < 90; columns++) {
      const { text, indent, breaks } = wrapped(line, columns);
      const pieces = [0, ...breaks].map((start, index) => text.slice(start, breaks[index]).trimEnd());
      assert.ok(pieces.every((piece, index) => widthOf(piece) + indent + (index ? 2 : 0) <= columns));
    }
  }
});

test("a brief line loses its operands' types and keeps its result's", () => {
  assert.equal(briefly(CALL), "  %1 = torch.aten.mm %x, %w : … -> !torch.vtensor<[2,4],f32>");
});

test("matches and changes are given as ranges", () => {
  assert.deepEqual(occurrences("Add add", "add"), [[0, 3], [4, 7]]);
  assert.deepEqual(difference("%0 = math.tanh %x", "%0 = math.sin %x"), [[10, 14]]);
  assert.deepEqual(difference("return", "%0 = math.sin %x"), []);
});

test("a value is followed within its own region", () => {
  const lines = [
    "func.func @f(%x: f32) {",
    "  %1 = math.exp %x",
    "  scf.execute_region {",
    "    %1 = math.sin %x",
    "    use %1",
    "  }",
    "  %10 = math.cos %1",
    "  return %10",
    "}",
  ];
  assert.deepEqual(definitionAndUses(lines, "%1", 6), { definition: 1, uses: [6] });
  assert.deepEqual(definitionAndUses(lines, "%1", 4), { definition: 3, uses: [4] });
  assert.deepEqual(definitionAndUses(lines, "%x", 3), { definition: 0, uses: [1, 3] });
});

test("an op is explained by its own entry, then by its dialect's", () => {
  assert.equal(explain("torch.aten.mm", "mlir"), "A matrix product.");
  assert.match(explain("math.cbrt", "mlir"), /^math has/);
  assert.equal(explain("constructor.name", "mlir"), "");
});

test("an edit replaces or removes its entries, and a module is in one group at most", () => {
  assert.deepEqual(withEntries({ a: "x", b: "y" }, ["a", "c"], "z"), { b: "y", a: "z", c: "z" });
  assert.deepEqual(withEntries({ a: "x", b: "y" }, ["a"], ""), { b: "y" });
  assert.deepEqual(withGroup({ Stem: ["a"], Head: ["b"] }, ["a"], "Head"), { Head: ["b", "a"] });
});
