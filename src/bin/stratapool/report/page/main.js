// Puts the parts on the page, and connects them to the controls.

function highlight(block) {
  markInHeap(block && map.pieces.find((piece) => piece.block === block));
  return markInTimeline(block);
}

function drawView() {
  drawTimeline();
  kinds.forEach((kind, index) => drawOverview($("kinds").children[index].lastChild, kind));
  markInTimeline(null);
  $("reset").disabled = !state.range && !heapRange && !isFiltered();
}

function draw() {
  const { kind, event } = state;
  const point = pointAt(kind, event);
  const place = { [END.event]: "At the end", [kind.peak_event]: "At the peak" }[event];
  const blocks = kind.blocks.filter((block) => isLive(block, event));
  const unseen = point.live - blocks.reduce((sum, { size }) => sum + size, 0);
  $("timeline-title").textContent = `${kind.name[0].toUpperCase()}${kind.name.slice(1)} memory`;
  $("moment").textContent = place ?? "At the chosen moment";
  $("moment-figures").textContent = [
    when(point),
    unseen > 0
      ? `${bytes(point.live)} live, of which ${bytes(unseen)} is in blocks that are not drawn`
      : `${bytes(point.live)} live in ${counted(blocks.length, "block")}`,
    `${bytes(point.reserved)} reserved`,
    ...(isFiltered()
      ? [`${bytes(shownNow().reduce((sum, { size }) => sum + size, 0))} shown`]
      : []),
  ].join(" · ");
  $("to-peak").disabled = event === kind.peak_event;
  $("to-end").disabled = event === END.event;
  const left = kind.allocations - state.shown.length;
  const rest = `${counted(left, "block")} ${isFiltered() ? "filtered out" : "too small or brief to keep"}`;
  $("rest").replaceChildren(...(left ? [element("i", { className: "key rest" }), rest] : []));
  kinds.forEach((other, i) => $("kinds").children[i].setAttribute("aria-pressed", other === kind));
  drawHeap();
  drawView();
  markInHeap(null);
  drawHolders((name) => update({ only: name === state.only ? null : name }));
  drawBlocks(({ born, freed }) => {
    const [from, to] = [born, freed ?? END].map((moment) => moment[state.axis]);
    zoomTo(from - (to - from) / 4, to + (to - from) / 4);
    drawView();
    $("timeline").scrollIntoView({ block: "nearest" });
  }, highlight);
}

function update(changes) {
  if ("event" in changes) heapRange = null;
  Object.assign(state, changes);
  $("group").value = state.group;
  $("axis").value = state.axis;
  if ("group" in changes) colourBlocks();
  filterBlocks();
  draw();
}

// A residency starts at its peak, coloured by tag unless that would give one colour.
function chooseKind(kind, event = kind.peak_event) {
  const group = kind.blocks.some(({ tag }) => tag !== data.tags[0]) ? "tag" : "size";
  update({ kind, event, group, only: null });
}

function chooseMoment(event) {
  const place = pointAt(state.kind, event)[state.axis];
  const [from, to] = viewRange();
  if (place < from || place > to) zoomTo(place - (to - from) / 2, place + (to - from) / 2);
  update({ event });
}

function zoomAbout(place, factor) {
  zoomTo(...viewRange().map((end) => place + (end - place) * factor));
  drawView();
}

function describeFailure({ requested_bytes, residency, tag, live_bytes, recorded }) {
  const request = `${bytes(requested_bytes)} of ${residency} memory for ${shorten(printable(tag))}`;
  return `${request} failed in the ${recorded ? "program" : "replay"}, with ${bytes(live_bytes)} live`;
}

function connectTimeline() {
  const canvas = $("timeline");
  watchPointer(canvas, {
    hover(at, event) {
      const { point, block, failure } = probeTimeline(at);
      const pen = highlight(block);
      pen.fillStyle = `${theme("ink")}70`;
      pen.fillRect(xOf(placeAt(at.x)), MARGIN.top, 1, plot.height);
      const levels = [
        ["live", bytes(point.live)],
        ["reserved", bytes(point.reserved)],
      ];
      if (failure) levels.push(["request", describeFailure(failure)]);
      showTip(event, ...(block ? describeBlock(block) : []), element("b", {}, when(point)), levels);
    },
    leave: () => highlight(null),
    click(at) {
      const { point, failure } = probeTimeline(at);
      update({ event: (failure ?? point).event });
    },
    drag(start, at) {
      if (start.shift) {
        const [from, to] = (start.range ??= viewRange());
        const shift = ((start.x - at.x) / plot.width) * (to - from);
        zoomTo(from + shift, to + shift);
        return drawView();
      }
      const pen = highlight(null);
      const [from, to] = [start.x, at.x].map((x) => xOf(placeAt(x)));
      pen.fillStyle = `${theme("ink")}38`;
      pen.fillRect(from, MARGIN.top, to - from, plot.height);
    },
    drop(start, at) {
      if (!start.shift) zoomTo(placeAt(Math.min(start.x, at.x)), placeAt(Math.max(start.x, at.x)));
      drawView();
    },
  });
  canvas.ondblclick = () => update({ range: null });
  // A pinch arrives as a wheel with Ctrl. A plain wheel is left to scroll the page.
  const pinch = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoomAbout(placeAt(event.offsetX), Math.exp(clamp(event.deltaY, -40, 40) / 100));
  };
  canvas.addEventListener("wheel", pinch, { passive: false });
  canvas.onkeydown = (pressed) => {
    const { points } = state.kind;
    const earlier = points[leading(points, ({ event }) => event < state.event) - 1];
    const later = points[leading(points, ({ event }) => event <= state.event)];
    const step = { ArrowLeft: earlier, ArrowRight: later }[pressed.key];
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[pressed.key];
    if (pressed.ctrlKey || pressed.metaKey || pressed.altKey || !(step || factor)) return;
    pressed.preventDefault();
    if (step) chooseMoment(step.event);
    else zoomAbout(pointAt(state.kind, state.event)[state.axis], factor);
  };
}

function connectHeap() {
  const stretch = (...ends) => {
    const [from, to] = ends.map(heapPlaceAt).sort((a, b) => a - b);
    return { from, to: Math.max(to, from + HEAP_ROWS) };
  };
  const zoomHeap = (range) => {
    heapRange = range;
    draw();
  };
  watchPointer($("heap"), {
    hover(at, event) {
      const piece = probeHeap(at);
      markInTimeline(piece?.block);
      markInHeap(piece);
      if (piece?.block) return showTip(event, ...describeBlock(piece.block));
      const title = piece?.isCut ? "A gap, not to scale" : "A gap between blocks";
      if (piece) showTip(event, element("b", {}, title), [["size", bytes(piece.gap)]]);
    },
    leave: () => highlight(null),
    drag: (start, at) => markInHeap(stretch(start, at)),
    drop: (start, at) => zoomHeap(Object.values(stretch(start, at))),
  });
  $("heap").ondblclick = $("addresses").onchange = () => zoomHeap(null);
}

function connectControls() {
  $("filter").oninput = () => update({ filter: $("filter").value.trim() });
  $("group").onchange = () => update({ group: $("group").value, only: null });
  $("axis").onchange = () => update({ axis: $("axis").value, range: null });
  $("axis").disabled = !hasTime;
  $("to-peak").onclick = () => chooseMoment(state.kind.peak_event);
  $("to-end").onclick = () => chooseMoment(END.event);
  $("reset").onclick = () => {
    $("filter").value = "";
    update({ event: state.event, range: null, filter: "", only: null });
  };
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

function kindCard(kind) {
  const byPyTorch = data.snapshot?.pytorch_peak_reserved_bytes;
  const figure = (label, value, className = "") =>
    element("span", { className }, element("small", {}, label), element("b", {}, value));
  return element(
    "button",
    { className: "kind", onclick: () => chooseKind(kind) },
    figure(`${kind.name}, peak live`, bytes(kind.peak_live)),
    figure(byPyTorch ? "stratapool reserves" : "peak reserved", bytes(kind.peak_reserved)),
    byPyTorch ? figure("PyTorch reserved", bytes(byPyTorch)) : "",
    figure("live at the end", bytes(kind.final_live), "more"),
    figure("ever requested", bytes(kind.requested), "more"),
    element("canvas"),
  );
}

function failureNotice(failure) {
  const kind = kinds.find(({ name }) => name === failure.residency);
  const onclick = () => chooseKind(kind, failure.event);
  const text = `At ${when(failedAt(failure))}, ${describeFailure(failure)}.`;
  return element("li", {}, text, kind ? element("button", { onclick }, "Show that moment") : "");
}

document.title = `${data.name} · stratapool report`;
$("name").textContent = printable(data.name);
$("about").textContent = [
  ...(data.snapshot ? [`PyTorch snapshot of device ${data.snapshot.device}`] : []),
  counted(data.events, "event"),
  counted(data.streams.length, "stream"),
  ...(hasTime ? [duration(data.micros)] : []),
  ...(data.snapshot?.older_blocks
    ? [`${counted(data.snapshot.older_blocks, "block")} older than the history`]
    : []),
].join(" · ");
$("notices").append(
  ...data.failures.slice(0, 3).map(failureNotice),
  ...data.warnings.map((warning) => element("li", {}, warning)),
  ...(kinds.length ? [] : [element("li", {}, "Nothing was allocated.")]),
);
if (kinds.length) {
  $("main").hidden = false;
  $("kinds").append(...kinds.map(kindCard));
  connectTimeline();
  connectHeap();
  connectControls();
  chooseKind(kinds[0]);
}
