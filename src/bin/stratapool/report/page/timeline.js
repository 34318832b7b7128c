// Memory over time: a band for each block, the oldest lowest, under the line of what is reserved.

const MARGIN = { left: 62, right: 18, top: 22, bottom: 22 };

// The last drawing: its size, the point in each column of pixels, and the block in each pixel.
let plot = null;

// There is a little room after the last event, so that its state has a width.
const wholeRange = () => [0, Math.max(END[state.axis] * 1.005, END[state.axis] + 1)];
const viewRange = () => state.range ?? wholeRange();

function zoomTo(from, to) {
  const [, end] = wholeRange();
  const span = clamp(to - from, Math.min(4, end), end);
  const start = clamp((from + to - span) / 2, 0, end - span);
  state.range = span < end ? [start, start + span] : null;
}

// For each column, the point in it at which the most is live, so that no spike is lost.
function columnsOf(kind, [from, to], count) {
  const { points } = kind;
  let next = Math.max(
    1,
    leading(points, (point) => point[state.axis] < from),
  );
  return Array.from({ length: count }, (_, column) => {
    const edge = from + ((column + 1) * (to - from)) / count;
    let best = null;
    for (; next < points.length && points[next][state.axis] < edge; next++) {
      if (!best || points[next].live > best.live) best = points[next];
    }
    return best ?? points[next - 1];
  });
}

// Calls `visit` with each column's live blocks, among those that are shown.
function sweep(columns, visit) {
  let [live, next] = [[], 0];
  columns.forEach(({ event }, column) => {
    for (; state.shown[next]?.born.event <= event; next++) live.push(state.shown[next]);
    live = live.filter((block) => isLive(block, event));
    visit(live, column);
  });
}

// The scale fits what is reserved, unless the blocks would then be too thin to see.
function tallest(columns) {
  const isMostlyIdle = state.kind.peak_reserved > 20 * state.kind.peak_live;
  if (!isFiltered() && !isMostlyIdle) return Math.max(...columns.map(({ reserved }) => reserved));
  let most = 0;
  sweep(
    columns,
    (live) =>
      (most = Math.max(
        most,
        live.reduce((sum, { size }) => sum + size, 0),
      )),
  );
  return most;
}

// Tens of thousands of bands are too many for paths, so they are painted pixel by pixel.
function paintBands(columns, top, width, height) {
  const image = new ImageData(width, height);
  const owners = new Int32Array(width * height).fill(-1);
  const pixels = new Uint32Array(image.data.buffer);
  const [idle, rest] = ["idle", "rest"].map((name) => pixel(channels(theme(name))));
  const row = (level) => Math.min(height, Math.round((level / top) * height));
  const fill = (column, from, to, colour, owner) => {
    for (let y = from; y < to; y++) {
      const at = (height - 1 - y) * width + column;
      pixels[at] = colour;
      owners[at] = owner;
    }
  };
  sweep(columns, (live, column) => {
    let [level, from] = [0, 0];
    for (const { size, shade, index } of live) {
      const to = row((level += size));
      if (to === from) continue;
      fill(column, from, to, shade.body, index);
      if (to - from > 5) fill(column, to - 1, to, shade.edge, index);
      from = to;
    }
    fill(column, from, row(columns[column].live), rest, -1);
    fill(column, row(columns[column].live), row(columns[column].reserved), idle, -1);
  });
  return [image, owners];
}

function strokeReserved(pen, columns, x, y) {
  pen.beginPath();
  columns.forEach(({ reserved }, column) => pen.lineTo(x(column), y(reserved)));
  pen.strokeStyle = theme("faint");
  pen.lineWidth = 1.25;
  pen.stroke();
}

const xOf = (place) => {
  const [from, to] = viewRange();
  return MARGIN.left + ((place - from) / (to - from)) * plot.width;
};

const placeAt = (x) => {
  const [from, to] = viewRange();
  return from + clamp((x - MARGIN.left) / plot.width, 0, 1) * (to - from);
};

function drawAxes(pen, top) {
  const bottom = MARGIN.top + plot.height;
  pen.textAlign = "right";
  for (let level = 0; level <= top; level += 2 ** Math.max(0, Math.ceil(Math.log2(top / 7)))) {
    const y = Math.round(bottom - (level / top) * plot.height);
    pen.fillStyle = `${theme("faint")}28`;
    pen.fillRect(MARGIN.left, y, plot.width, 1);
    pen.fillStyle = theme("faint");
    pen.fillText(bytes(level), MARGIN.left - 8, y);
  }
  const [from, to] = viewRange();
  const rough = Math.max(1, ((to - from) * 90) / plot.width);
  const step = [1, 2, 5, 10]
    .map((n) => n * 10 ** Math.floor(Math.log10(rough)))
    .find((n) => n >= rough);
  for (let place = Math.ceil(from / step) * step; place <= to; place += step) {
    const x = Math.round(xOf(place));
    pen.fillRect(x, bottom, 1, 4);
    pen.textAlign = "center";
    const label = state.axis === "time" ? duration(place, 12) : integer(place);
    const last = MARGIN.left + plot.width + MARGIN.right - pen.measureText(label).width / 2;
    pen.fillText(label, Math.min(x, last), bottom + 14);
  }
}

function drawMarks(pen) {
  const right = MARGIN.left + plot.width;
  const mark = (point, colour, draw) => {
    const x = Math.round(xOf(point[state.axis]));
    if (x < MARGIN.left || x > right) return;
    pen.fillStyle = colour;
    pen.fillRect(x, MARGIN.top - 6, 1, plot.height + 6);
    draw(x);
  };
  for (const failure of state.kind.failures) {
    mark(failedAt(failure), theme("alarm"), (x) => pen.fillRect(x - 3, MARGIN.top - 4, 7, 7));
  }
  const point = pointAt(state.kind, state.event);
  mark(point, theme("ink"), (x) => {
    const label = `${state.event === state.kind.peak_event ? "peak " : ""}${bytes(point.live)}`;
    const width = pen.measureText(label).width + 14;
    const left = clamp(x - width / 2, 0, right - width + MARGIN.right);
    pen.beginPath();
    pen.roundRect(left, 0, width, 17, 5);
    pen.fill();
    pen.fillStyle = theme("panel");
    pen.textAlign = "left";
    pen.fillText(label, left + 7, 9);
  });
}

function drawTimeline() {
  const [pen, outerWidth, outerHeight] = blank($("timeline"));
  const ratio = pixelRatio();
  const width = Math.max(1, outerWidth - MARGIN.left - MARGIN.right);
  const height = outerHeight - MARGIN.top - MARGIN.bottom;
  const [across, down] = [width, height].map((length) => Math.ceil(length * ratio));
  const columns = columnsOf(state.kind, viewRange(), across);
  const top = 1.03 * (tallest(columns) || state.kind.peak_reserved);
  const [image, owners] = paintBands(columns, top, across, down);
  plot = { width, height, across, down, columns, owners };
  pen.putImageData(image, MARGIN.left * ratio, MARGIN.top * ratio);

  pen.save();
  pen.beginPath();
  pen.rect(MARGIN.left, MARGIN.top, width, height);
  pen.clip();
  const y = (level) => MARGIN.top + height * (1 - level / top);
  strokeReserved(pen, columns, (column) => MARGIN.left + column / ratio, y);
  pen.restore();
  drawAxes(pen, top);
  drawMarks(pen);
}

// Darkens one block's band, or none. The pen that it returns draws over the chart.
function markInTimeline(block) {
  const [pen] = blank($("timeline-overlay"));
  if (block) {
    const image = new ImageData(plot.across, plot.down);
    const ink = [...channels(theme("ink")), 190];
    const next = (from) => plot.owners.indexOf(block.index, from);
    for (let at = next(0); at >= 0; at = next(at + 1)) image.data.set(ink, 4 * at);
    pen.putImageData(image, MARGIN.left * pixelRatio(), MARGIN.top * pixelRatio());
  }
  return pen;
}

// What lies under a point of the canvas.
function probeTimeline({ x, y }) {
  const column = clamp(Math.floor((x - MARGIN.left) * pixelRatio()), 0, plot.across - 1);
  const row = Math.floor((y - MARGIN.top) * pixelRatio());
  const failure = state.kind.failures.find((f) => Math.abs(xOf(failedAt(f)[state.axis]) - x) < 4);
  const block = state.kind.blocks[plot.owners[row * plot.across + column]];
  return { point: plot.columns[column], block, failure };
}

// A residency's whole run in small, with the part that is in view.
function drawOverview(canvas, kind) {
  const [pen, width, height] = blank(canvas);
  const columns = columnsOf(kind, wholeRange(), width);
  const y = (level) => height - (level / kind.peak_reserved) * (height - 2);
  for (const [figure, colour] of [
    ["reserved", theme("idle")],
    ["live", `${theme("accent")}b0`],
  ]) {
    pen.fillStyle = colour;
    columns.forEach((point, x) => pen.fillRect(x, y(point[figure]), 1, height));
  }
  strokeReserved(pen, columns, (x) => x, y);
  const [from, to] = viewRange().map((place) => (place / wholeRange()[1]) * width);
  pen.fillStyle = `${theme("panel")}b8`;
  pen.fillRect(0, 0, from, height);
  pen.fillRect(Math.max(to, from + 2), 0, width, height);
}
