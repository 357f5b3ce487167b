import assert from "node:assert/strict";
import { test } from "node:test";

import { Store, offlineModel } from "../../../explorer/widgets/static/store.js";

function connected() {
  const overview = { revision: 1, documents: [], bases: ["cpu"], parameters: [{ name: "w", handles: [2, 3] }] };
  const sent = [];
  const model = { ...offlineModel({ _overview: overview }), isOffline: false, send: (request) => sent.push(request) };
  return { store: new Store(model), overview, sent };
}

test("an input is selected with the ops that use it", () => {
  const { store } = connected();
  store.selectInputs([0]);
  assert.equal(store.selection.label, "w");
  assert.deepEqual([store.touches({ handles: [1, 2] }), store.covers({ handles: [1, 2] })], [true, false]);
  assert.ok(store.covers({ handles: [3] }) && store.touches({ inputs: [0] }));
});

test("a document is asked for once in a revision", async () => {
  const { store, overview, sent } = connected();
  const both = Promise.all([store.document(["ir", "flow"]), store.document(["ir", "flow"])]);
  assert.equal(sent.length, 1);
  store.receive({ id: sent[0].id, result: "text" });
  assert.deepEqual(await both, ["text", "text"]);
  store.set("_overview", { ...overview, revision: 2 });
  assert.equal(store.peek(["ir", "flow"]), undefined);
});

test("a failed request is not remembered", async () => {
  const { store, sent } = connected();
  const first = store.document(["source"]);
  store.receive({ id: sent[0].id, error: { message: "no source" } });
  await assert.rejects(first, /no source/);
  store.document(["source"]);
  assert.equal(sent.length, 2);
});

test("only an edit of the present trace is run", () => {
  const { store } = connected();
  store.set("_drafts", [{ basis: "cpu", stage: "linalg" }, { basis: "gone", stage: "flow" }]);
  assert.equal(store.draft.stage, "linalg");
});
