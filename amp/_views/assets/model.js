// The page's data, and what is left of a graph once some groups are folded.
"use strict";

const MOST_BOXES = 600;
// Layout time also follows the points at which arrows pass a row of boxes.
const MOST_CROSSED_ROWS = 600;
const FIRST_VIEW_BOXES = 20;
const FIELDS = ["kind", "name", "tone", "precision", "reason", "reads", "gives", "attrs", "flops"];

const data = JSON.parse(document.getElementById("data").textContent);

const root = { id: "g0", kind: "group", name: "", lineage: [], subgroups: [] };
const groups = [root];
for (const [parentNumber, repeated, type, name] of data.groups) {
  const parent = groups[parentNumber];
  const group = { id: `g${groups.length}`, kind: "group", parent, repeated, subgroups: [],
                  type: data.values[type], name };
  group.lineage = [...parent.lineage, group];
  parent.subgroups.push(group);
  groups.push(group);
}

const graphs = {};

/** The graph "before" or "after", unpacked when it is first asked for. */
function graphOf(side) {
  if (graphs[side]) return graphs[side];
  const kinds = [];
  const boxes = data[side].boxes.map(([group, twin, cells, place, noted], i) => {
    const [scope, source, code] = data.values[place], [verdict, notes] = data.values[noted];
    kinds[cells] ??= Object.fromEntries(FIELDS.map((field, at) => [field, data.values[cells][at]]));
    return Object.assign({ id: `b${i}`, parent: groups[group], twin, scope, source, code, verdict, notes }, kinds[cells]);
  });
  const arrows = data[side].arrows.map(([tail, head, type]) => (
    { tail: boxes[tail], head: boxes[head], label: data.values[type][0], tone: data.values[type][1] }));
  const totals = new Map(groups.map((group) => [group, {
    ops: 0, casts: 0, products: [], types: new Set(), flops: 0, halfFlops: 0, culprit: 0, damaged: 0 }]));
  for (const box of boxes) {
    for (let group = box.parent; group; group = group.parent) add(totals.get(group), box);
  }
  return (graphs[side] = { boxes, arrows, totals });
}

function add(total, box) {
  if (box.kind === "cast") total.casts++;
  if (box.kind !== "op") return;
  total.ops++;
  if (box.precision) total.types.add(box.precision.split("->")[0]);
  if (box.flops) total.products.push(box);
  total.flops += box.flops;
  if (box.tone === "half" || box.tone === "f8") total.halfFlops += box.flops;
  if (box.verdict in total) total[box.verdict]++;
}

/** What stands for a box on screen: its outermost folded group, or itself. */
function standIn(box, open) {
  return box.parent.lineage.find((group) => !open.has(group)) ?? box;
}

/** The items on screen, in order, and the arrows between them. Parallel arrows of one tone are merged. */
function fold(graph, open) {
  const shownAs = new Map(graph.boxes.map((box) => [box, standIn(box, open)]));
  const merged = new Map();
  for (const arrow of graph.arrows) {
    const tail = shownAs.get(arrow.tail), head = shownAs.get(arrow.head);
    if (tail === head) continue;
    const key = `${tail.id} ${head.id} ${arrow.tone}`;
    if (!merged.has(key)) merged.set(key, { ...arrow, tail, head, sources: new Set() });
    merged.get(key).sources.add(arrow.tail);
  }
  const arrows = [...merged.values()];
  for (const arrow of arrows) if (arrow.sources.size > 1) arrow.label += ` +${arrow.sources.size - 1}`;
  return { items: [...new Set(shownAs.values())], arrows };
}

/** Marks the longest arrows, beyond what a layout can route quickly, as `unrouted`. */
function spareLongArrows({ items, arrows }) {
  const order = new Map(items.map((item, i) => [item, i]));
  const rows = new Map(items.map((item) => [item, 0]));
  const forward = arrows.filter((arrow) => order.get(arrow.tail) < order.get(arrow.head));
  forward.sort((a, b) => order.get(a.head) - order.get(b.head));
  for (const { tail, head } of forward) rows.set(head, Math.max(rows.get(head), rows.get(tail) + 1));
  // A layout moves a box down to its first reader.
  const lowered = new Set();
  for (const { tail, head } of forward.sort((a, b) => order.get(b.tail) - order.get(a.tail))) {
    rows.set(tail, Math.min(lowered.has(tail) ? rows.get(tail) : Infinity, rows.get(head) - 1));
    lowered.add(tail);
  }
  const crossed = (arrow) => Math.abs(rows.get(arrow.head) - rows.get(arrow.tail)) - 1;
  let total = 0;
  for (const arrow of [...arrows].sort((a, b) => crossed(a) - crossed(b))) {
    total += crossed(arrow);
    arrow.unrouted = total > MOST_CROSSED_ROWS;
  }
}

function foldedOnScreen(graph, open) {
  return fold(graph, open).items.filter((item) => item.kind === "group");
}

/** The main groups are unfolded, level by level, while they fit on a screen. Repeated blocks start folded. */
function firstView(graph) {
  const all = graph.totals.get(root);
  const isMain = ({ ops, flops }) => 4 * ops >= all.ops || 10 * flops > all.flops;
  let open = new Set();
  for (;;) {
    const folded = foldedOnScreen(graph, open);
    const main = folded.filter((group) => isMain(graph.totals.get(group)));
    // Among repeated siblings, one that is unfolded would only look odd.
    const even = new Set(main.filter(({ repeated, type }) => repeated && type !== "repeat").map(({ parent }) => parent));
    const next = main.filter((group) => !group.repeated && !even.has(group.parent));
    const wider = new Set([...open, ...next]);
    const room = folded.length === 1 ? 2 * FIRST_VIEW_BOXES : FIRST_VIEW_BOXES;
    if (!next.length || fold(graph, wider).items.length > room) return open;
    open = wider;
  }
}

/** A group, and with it what would only cost another click: its small subgroups, or an only one. */
function unfolding(group, graph) {
  const ops = (inner) => graph.totals.get(inner).ops;
  const trivial = group.subgroups.filter((inner) => ops(group) <= 8 || ops(inner) === ops(group));
  return [group, ...trivial.flatMap((inner) => unfolding(inner, graph))];
}

function pathOf(group) {
  return group.lineage.filter(({ type }) => type !== "repeat" && type !== "part").map(({ name }) => name).join("/");
}

/** The groups and boxes that hold every word of the query. Those named by it come first. */
function search(graph, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const holds = (text) => words.every((word) => text.includes(word));
  const pathOfOnce = (group) => (group.path ??= pathOf(group));
  const text = (item) => (item.text ??= (item.kind === "group" ? pathOfOnce(item) : [
    item.name, item.precision, item.reason, item.scope, item.source, item.verdict, item.gives, item.notes,
    pathOfOnce(item.parent)].join(" ")).toLowerCase());
  const named = (item) => words.some((word) => item.name.toLowerCase().includes(word));
  const scopes = groups.filter((group) => group.parent && graph.totals.get(group).ops && holds(text(group)));
  const boxes = graph.boxes.filter((box) => holds(text(box)));
  return [...scopes.filter(named), ...boxes.filter(named), ...boxes.filter((box) => !named(box))];
}
