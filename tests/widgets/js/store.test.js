import assert from "node:assert/strict";
import { test } from "node:test";

import { Subscription } from "../../../explorer/widgets/static/subscription.js";
import { Store, offlineModel } from "../../../explorer/widgets/static/store.js";

function connected() {
  const overview = { stamp: { program: "1" }, documents: [], bases: ["cpu"], parameters: [{ name: "w", handles: [2, 3] }] };
  const sent = [];
  const model = { ...offlineModel({ _overview: overview, _versions: { data: "0", edit: "" }, _drafts: [] }), isOffline: false, send: (request) => sent.push(request) };
  return { store: new Store(model), overview, sent };
}

test("an input is selected with the ops that use it", () => {
  const { store } = connected();
  store.selectInputs([0]);
  assert.equal(store.selection.label, "w");
  assert.deepEqual([store.touches({ handles: [1, 2] }), store.covers({ handles: [1, 2] })], [true, false]);
  assert.ok(store.covers({ handles: [3] }) && store.touches({ inputs: [0] }));
});

test("a document is asked for once for a program", async () => {
  const { store, overview, sent } = connected();
  const both = Promise.all([store.document(["ir", "flow"]), store.document(["ir", "flow"])]);
  assert.equal(sent.length, 1);
  store.receive({ id: sent[0].id, result: "text" });
  assert.deepEqual(await both, ["text", "text"]);
  store.set("_overview", { ...overview, stamp: { program: "2" } });
  assert.equal(store.peek(["ir", "flow"]), undefined);
});

function subscribed() {
  const [{ store, sent }, shown] = [connected(), []];
  const handlers = { wait() {}, show: ({ text }) => shown.push(text), fail: ({ message }) => shown.push(message) };
  new Subscription(store, handlers, store.endings.signal).load(["value"]);
  const answer = (text, data) => {
    store.receive({ id: sent.at(-1).id, result: { text, stamp: { data } } });
    return new Promise(setImmediate);
  };
  return { store, sent, shown, answer };
}

test("a document is asked for again only when a part that it depends on changes", async () => {
  const { store, sent, shown, answer } = subscribed();
  await answer("old", "0");
  store.set("_versions", { data: "0", timing: "1" });
  assert.equal(sent.length, 1);
  store.set("_versions", { data: "1", timing: "1" });
  await answer("new", "1");
  assert.deepEqual(shown, ["old", "new"]);
});

test("an answer that was outdated on its way is never shown", async () => {
  const { store, shown, answer } = subscribed();
  store.set("_versions", { data: "1", edit: "" });
  await answer("old", "0");
  await answer("new", "1");
  assert.deepEqual(shown, ["new"]);
});

test("an answer that overtakes its versions is shown, and asked for once", async () => {
  const { store, sent, shown, answer } = subscribed();
  await answer("new", "1");
  store.set("_versions", { data: "1", edit: "" });
  assert.deepEqual([shown, sent.length], [["new"], 1]);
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
