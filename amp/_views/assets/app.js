// The page's state, its camera and its controls.
"use strict";

const byId = (id) => document.getElementById(id);
const canvas = byId("canvas"), scene = byId("scene");
const state = { side: "after", open: new Set(), selected: null, results: null, drawn: null };
const camera = { x: 0, y: 0, scale: 1 };
const graph = () => graphOf(state.side);
// Below this, names cannot be read, so a tall graph is shown from its top.
const SMALLEST_FIT = 0.55;

function tell(message) {
  byId("notice").textContent = message;
  byId("notice").hidden = !message;
}

/** Draws the graph with these groups open. Past the limit it says so, changes nothing and returns false. */
function show(open, side = state.side) {
  const view = fold(graphOf(side), open);
  if (view.items.length > MOST_BOXES) {
    tell(`That would lay out ${view.items.length.toLocaleString("en")} boxes, and the limit is ${MOST_BOXES}. `
         + "Fold other groups first, or search for what you need.");
    return false;
  }
  Object.assign(state, { open, side, drawn: draw(scene, view, graphOf(side), activate) });
  const unrouted = view.arrows.filter((arrow) => arrow.unrouted).length;
  tell(unrouted ? `${count(unrouted, "long arrow")} left out of the layout and drawn faint. Fold groups to route them.` : "");
  return true;
}

/** Brings the panel, the highlights and the switch up to date. */
function refresh() {
  const { selected, results } = state;
  const matches = new Set(selected ? [] : results?.map((item) => standIn(item, state.open)));
  for (const [item, element] of state.drawn?.elements ?? []) {
    element.classList.toggle("selected", item === selected);
    element.classList.toggle("match", matches.has(item));
  }
  const go = { reveal, list: (items) => update({ selected: null, results: items }) };
  const back = h("button", { class: "back", click: goBack }, selected && results ? "← Matches" : "← Summary");
  const content = selected ? [back, (selected.kind === "group" ? groupPanel : boxPanel)(selected, graph(), go)]
    : results ? [back, resultsPanel(results, go)] : summaryPanel(graph(), state.side === "after", go);
  byId("panel").replaceChildren(h("div", {}, content));
  byId("panel").scrollTop = 0;
  for (const side of ["before", "after"]) byId(side).setAttribute("aria-pressed", side === state.side);
  drawLegend(byId("legend"), graph());
}

function update(changes) {
  Object.assign(state, changes);
  refresh();
}

function goBack() {
  if (state.selected) return update({ selected: null });
  byId("search").value = "";
  return update({ results: null });
}

function moveCamera(changes) {
  Object.assign(camera, changes);
  scene.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
}

function zoom(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  const scale = Math.min(4, Math.max(0.02, camera.scale * factor)), ratio = scale / camera.scale;
  moveCamera({ scale, x: x - (x - camera.x) * ratio, y: y - (y - camera.y) * ratio });
}

function lookAt(item, smallest = SMALLEST_FIT, largest = 1.1) {
  const place = state.drawn?.places.get(item), { clientWidth: width, clientHeight: height } = canvas;
  if (!place || !width) return;
  const fits = Math.min((width - 32) / place.width, (height - 32) / place.height);
  const scale = Math.min(largest, Math.max(smallest, fits));
  const top = Math.max(16, (height - place.height * scale) / 2);
  moveCamera({ scale, x: width / 2 - place.x * scale, y: top - (place.y - place.height / 2) * scale });
}

/** Runs `change`, then moves the camera so that the top of `item`, or of `successor`, is where it was. */
function keepingInPlace(item, change, successor = item) {
  const old = state.drawn?.places.get(item);
  if (!change()) return false;
  const now = state.drawn.places.get(successor);
  if (old && now) {
    moveCamera({ x: camera.x + (old.x - now.x) * camera.scale,
                 y: camera.y + (old.y - old.height / 2 - now.y + now.height / 2) * camera.scale });
  }
  return true;
}

function isInSight(item) {
  const { x, y, width, height } = state.drawn.places.get(item);
  const within = (centre, size, shift, room) => (
    (centre - size / 2) * camera.scale + shift >= 0 && (centre + size / 2) * camera.scale + shift <= room);
  return within(x, width, camera.x, canvas.clientWidth) && within(y, height, camera.y, canvas.clientHeight);
}

/** A click or a key on an item: select it and, if it is a group, fold or unfold it. */
function activate(item, byKey = false) {
  if (item.kind === "group") {
    const open = new Set(state.open);
    if (!open.delete(item)) unfolding(item, graph()).forEach((group) => open.add(group));
    if (!keepingInPlace(item, () => show(open))) return;
    if (!isInSight(item)) lookAt(item, Math.min(0.7, camera.scale), camera.scale);
    if (byKey) state.drawn.elements.get(item).focus({ preventScroll: true });
  }
  update({ selected: item });
}

/** Unfolds the groups around an item, folding all others if there is no room, and goes there. */
function reveal(item) {
  const around = item.parent.lineage;
  const shown = state.drawn?.places.has(item) || show(new Set([...state.open, ...around])) || show(new Set(around));
  if (shown) lookAt(item, SMALLEST_FIT, 1);
  update({ selected: item });
}

function switchTo(side) {
  const old = state.selected, twins = graphOf(side).boxes.filter((box) => box.twin === old?.twin);
  const selected = old?.kind === "group" ? old : twins.find((box) => box.kind !== "cast") ?? null;
  const anchor = state.drawn?.places.has(old) && selected ? old : root;
  if (!keepingInPlace(anchor, () => show(state.open, side), anchor === root ? root : selected)) return;
  if (anchor === root && scene.getBoundingClientRect().bottom < canvas.clientHeight / 2) lookAt(root);
  const query = byId("search").value.trim();
  update({ selected, results: query ? search(graph(), query) : null });
}

function showWhole(open) {
  if (!show(open)) return;
  lookAt(root);
  refresh();
}

function listenToPointer() {
  let dragged = 0;
  canvas.addEventListener("pointerdown", () => { dragged = 0; });
  canvas.addEventListener("pointermove", (event) => {
    if (!event.buttons) return;
    dragged += Math.hypot(event.movementX, event.movementY);
    if (dragged <= 4) return;
    canvas.setPointerCapture(event.pointerId);  // The click that ends a drag then misses the items.
    moveCamera({ x: camera.x + event.movementX, y: camera.y + event.movementY });
  });
  canvas.addEventListener("click", (event) => {
    if (dragged <= 4 && !event.target.closest(".item, .heading")) update({ selected: null });
  });
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    const { left, top } = canvas.getBoundingClientRect(), unit = event.deltaMode ? 16 : 1;
    if (event.ctrlKey || event.metaKey) {
      const step = Math.max(-30, Math.min(30, event.deltaY * unit));
      zoom(Math.exp(-step / 100), event.clientX - left, event.clientY - top);
    } else {
      moveCamera({ x: camera.x - event.deltaX * unit, y: camera.y - event.deltaY * unit });
    }
  }, { passive: false });
}

function listenToControls() {
  const clicks = {
    before: () => switchTo("before"),
    after: () => switchTo("after"),
    fold: () => showWhole(new Set()),
    unfold: () => showWhole(new Set([...state.open, ...foldedOnScreen(graph(), state.open)])),
    fit: () => lookAt(root, 0.02),
    "zoom-in": () => zoom(1.3),
    "zoom-out": () => zoom(1 / 1.3),
  };
  for (const [id, click] of Object.entries(clicks)) byId(id).addEventListener("click", click);

  const box = byId("search");
  box.addEventListener("input", () => update({ selected: null, results: box.value.trim() ? search(graph(), box.value) : null }));
  box.addEventListener("keydown", ({ key }) => {
    const { results, selected } = state;
    if (key === "Enter" && results?.length) reveal(results[(results.indexOf(selected) + 1) % results.length]);
  });
  const keys = { "/": () => box.focus(), b: () => switchTo(state.side === "after" ? "before" : "after"),
                 f: clicks.fit, "+": clicks["zoom-in"], "-": clicks["zoom-out"], Escape: goBack };
  document.addEventListener("keydown", (event) => {
    if (event.target === box || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(keys, event.key)) return;
    event.preventDefault();
    keys[event.key]();
  });
}

function start() {
  byId("title").textContent = data.title;
  byId("policy").textContent = data.summary.policy;
  drawMarkers(byId("markers"));
  listenToPointer();
  listenToControls();
  show(firstView(graph()));
  refresh();
  // A frame in a notebook may have no size yet.
  const sized = new ResizeObserver(() => {
    if (!canvas.clientWidth) return;
    sized.disconnect();
    const culprit = graph().boxes.find((box) => box.verdict === "culprit");
    if (culprit) reveal(culprit);
    else lookAt(root);
  });
  sized.observe(canvas);
}

start();
