// The live blocks in the order of their addresses, wrapped into rows like text.

const HEAP_ROWS = 12;

// The last drawing. Its pieces are blocks and the gaps between them, laid end to end.
let map = null;
// The part of that length that is in view, or null for all of it.
let heapRange = null;

function layOut(blocks) {
  const key = $("addresses").value;
  const placed = blocks.map((block) => ({ block, address: BigInt(block[key]) }));
  placed.sort((a, b) => Number(a.address - b.address));
  // A gap this large lies between separate ranges, and drawn to scale it would hide the rest.
  const live = blocks.reduce((sum, { size }) => sum + size, 0);
  const far = Math.max(live / 2, Math.min(state.kind.peak_live / 2, live * 8));
  const pieces = [];
  let [length, end] = [0, placed[0]?.address];
  const add = (piece, size) => pieces.push({ ...piece, from: length, to: (length += size) });
  for (const { block, address } of placed) {
    const gap = Number(address - end);
    if (gap > far) add({ gap, isCut: true }, live / 600);
    else if (gap > 0) add({ gap }, gap);
    add({ block }, block.size);
    end = address + BigInt(block.size);
  }
  return { pieces, length };
}

// Calls `draw` with the rectangle of each row that a stretch of the heap crosses.
function eachRectangle({ from, to }, draw) {
  const { start, perRow, width, rowHeight } = map;
  const [first, last] = [from, to].map((at) => clamp((at - start) / perRow, 0, HEAP_ROWS));
  for (let row = Math.floor(first); row < last && first < last; row++) {
    const [left, right] = [Math.max(first - row, 0), Math.min(last - row, 1)];
    draw(left * width, row * rowHeight, (right - left) * width, rowHeight - 3);
  }
}

function drawHeap() {
  const [pen, width, height] = blank($("heap"));
  const { pieces, length } = layOut(
    state.kind.blocks.filter((block) => isLive(block, state.event)),
  );
  const [start, end] = heapRange ?? [0, length || 1];
  map = { pieces, start, width, perRow: (end - start) / HEAP_ROWS, rowHeight: height / HEAP_ROWS };
  const [shown, rest, panel] = [new Set(shownNow()), theme("rest"), theme("panel")];
  pen.fillStyle = theme("idle");
  eachRectangle({ from: 0, to: length }, (...box) => pen.fillRect(...box));
  for (const piece of pieces.filter(({ block, isCut }) => block || isCut)) {
    const { block } = piece;
    let wantsLabel = shown.has(block);
    eachRectangle(piece, (x, y, w, h) => {
      pen.fillStyle = block ? (shown.has(block) ? block.shade.css : rest) : panel;
      pen.fillRect(x, y, w > 3 ? w - 1 : Math.max(w, 0.5), h);
      pen.fillStyle = block ? "#10141c" : theme("faint");
      const label = block ? bytes(block.size) : "⋯";
      if (!block && w > 8)
        pen.fillText(label, x + (w - pen.measureText(label).width) / 2, y + h / 2);
      if (wantsLabel && w > 62) {
        pen.fillText(label, x + 5, y + h / 2 + 1);
        wantsLabel = false;
      }
    });
  }
  const gaps = pieces.filter(({ gap, isCut }) => gap && !isCut).map(({ gap }) => gap);
  const [sum, widest] = [gaps.reduce((a, b) => a + b, 0), gaps.reduce((a, b) => Math.max(a, b), 0)];
  const drawn = pieces.reduce((total, { block }) => total + (block?.size ?? 0), 0);
  const between =
    drawn < pointAt(state.kind, state.event).live
      ? "the gaps also hold blocks that are not drawn"
      : `${bytes(sum)} between the blocks, at most ${bytes(widest)} in one piece`;
  const figures = `Each row is ${bytes(Math.ceil(map.perRow))} · ${between}`;
  $("heap-figures").textContent = length ? figures : "Nothing is live";
}

function heapPlaceAt({ x, y }) {
  const row = clamp(Math.floor(y / map.rowHeight), 0, HEAP_ROWS - 1);
  return map.start + (row + clamp(x / map.width, 0, 1)) * map.perRow;
}

function probeHeap(point) {
  const place = heapPlaceAt(point);
  return map.pieces[leading(map.pieces, ({ to }) => to <= place)];
}

function markInHeap(stretch) {
  const [pen] = blank($("heap-overlay"));
  pen.fillStyle = `${theme("ink")}90`;
  if (stretch) eachRectangle(stretch, (x, y, w, h) => pen.fillRect(x, y, Math.max(w, 2), h));
}
