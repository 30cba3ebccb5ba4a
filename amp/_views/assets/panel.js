// The side panel: the summary, search results, or one item. `go` holds what its buttons do.
"use strict";

const MOST_ROWS = 60;

const section = (title, content) => (content?.length === 0 || !content ? null : [h("h3", {}, title), content]);
const chip = (tone, text) => text && h("span", { class: `chip ${tone}` }, text);
const soft = (text) => text && h("p", { class: "soft" }, text);

function terms(pairs) {
  const given = pairs.filter(([, value]) => value);
  return given.length ? h("dl", {}, given.map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)])) : null;
}

function rows(items, draw) {
  const more = items.length - MOST_ROWS;
  return [...items.slice(0, MOST_ROWS).map(draw), ...(more > 0 ? [soft(`and ${more.toLocaleString("en")} more`)] : [])];
}

function itemRow(item, go) {
  const where = [pathOf(item.parent), item.source].filter(Boolean).join(" · ");
  return h("button", { class: `row ${item.verdict ?? ""}`, click: () => go.reveal(item) }, h("span", {}, item.name),
           chip(item.tone ?? "other", arrowed(item.precision ?? "") || item.kind),
           where && h("span", { class: "soft" }, where));
}

/** One row for each op and precision, the matmuls first. */
function opRows(boxes, go) {
  const kinds = new Map();
  for (const box of boxes.filter(({ precision }) => precision)) {
    const key = `${box.name} ${box.precision}`;
    if (!kinds.has(key)) kinds.set(key, []);
    kinds.get(key).push(box);
  }
  const rank = ([box]) => (box.flops ? 2 : box.kind === "cast" ? 1 : 0);
  const sorted = [...kinds.values()].sort((a, b) => rank(b) - rank(a) || b.length - a.length);
  return rows(sorted, (same) => h(
    "button", { class: "row", click: () => go.list(same) },
    h("span", {}, `${same[0].name} `, h("small", { class: "soft" }, `×${same.length.toLocaleString("en")}`)),
    chip(same[0].tone, arrowed(same[0].precision))));
}

function summaryPanel(graph, isAfter, go) {
  const { figures, remarks, fusions, warnings } = data.summary;
  const found = (verdict) => rows(graph.boxes.filter((box) => box.verdict === verdict), (box) => itemRow(box, go));
  if (!isAfter) return [h("h2", {}, "As traced"), section("Ops", opRows(graph.boxes, go))];
  return [
    figures.map(([figure, meaning]) => h("p", { class: "figure" }, h("b", {}, figure), meaning)),
    remarks.map(soft),
    section("Culprits", found("culprit")),
    section("Warnings", warnings.map((text) => h("p", { class: "warning" }, text))),
    section("Fusions", rows(fusions, ([kind, times, made, detail, source]) => h("div", { class: "row" },
      h("span", {}, `${kind} `, h("small", { class: "soft" }, `×${times}`)),
      chip(made === "yes" ? "half" : "other", made === "yes" ? "made" : "missed"),
      h("span", { class: "soft", title: source }, detail)))),
    section("Ops", opRows(graph.boxes, go)),
    section("Damaged downstream", found("damaged")),
  ];
}

function resultsPanel(items, go) {
  const title = items.length === 1 ? "1 match" : `${items.length.toLocaleString("en")} matches`;
  return [h("h2", {}, title), soft(items.length ? "Enter goes to the next." : "Try an op, a scope or a dtype."),
          rows(items, (item) => itemRow(item, go))];
}

function groupPanel(group, graph, go) {
  const total = graph.totals.get(group), all = graph.totals.get(root);
  const inside = graph.boxes.filter((box) => box.parent.lineage.includes(group));
  return [
    h("h2", {}, group.name), soft(pathOf(group.parent)),
    terms([["Ops", total.ops.toLocaleString("en")], ["Casts", total.casts.toLocaleString("en")],
           ["Matmul FLOPs", total.flops && `${percent(total.flops, all.flops)} of the graph's`],
           ["In half", total.flops && `${percent(total.halfFlops, total.flops)} of those`]]),
    section("Ops", opRows(inside, go)),
  ];
}

function boxPanel(box, graph, go) {
  const code = (texts) => texts.length && h("code", {}, texts.join("\n"));
  const neighbours = (near, far) => rows(
    [...new Set(graph.arrows.filter((arrow) => arrow[near] === box).map((arrow) => arrow[far]))],
    (other) => itemRow(other, go));
  const work = new Intl.NumberFormat("en", { notation: "engineering", maximumSignificantDigits: 3 });
  return [
    h("h2", {}, box.name, chip(box.tone, arrowed(box.precision)), box.verdict !== "ok" && chip(box.verdict, box.verdict)),
    soft(box.scope || pathOf(box.parent)),
    section("Why", box.reason && h("p", { class: `reason ${box.tone}` }, box.reason)),
    section(box.verdict ? "Findings" : "Notes", terms(box.notes.filter(([label]) => label !== "selector"))),
    section("Selectors", box.notes.filter(([label]) => label === "selector").map(([, text]) => h("div", {}, code([text])))),
    section("Types", terms([
      ["Reads", code(box.reads)], ["Gives", code(box.gives)], ["With", box.attrs && code([box.attrs])],
      ["FLOPs", box.flops && `${work.format(box.flops).replace("E", "e")} (${percent(box.flops, graph.totals.get(root).flops)})`]])),
    section("Source", box.source && h("div", {}, box.source, box.code && h("pre", {}, box.code))),
    section("Reads from", neighbours("head", "tail")),
    section("Read by", neighbours("tail", "head")),
  ];
}
