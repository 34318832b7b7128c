// The trace, and what the reader has chosen to see of it. `mod.rs` writes the data.

const data = JSON.parse($("data").textContent);
const hasTime = data.micros > 0;

// How many of a sorted list's items pass `test`, which the first ones do.
function leading(list, test) {
  let [low, high] = [0, list.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (test(list[middle])) low = middle + 1;
    else high = middle;
  }
  return low;
}

function readBlock(row, index) {
  const [size, born, bornTime, freed, freedTime, tag, stream, thread, pointer, address] = row;
  return {
    index,
    size,
    born: { event: born, time: bornTime },
    freed: freed ? { event: freed, time: freedTime } : null,
    tag: data.tags[tag],
    stream: data.streams[stream],
    thread: data.threads[thread],
    pointer: `0x${pointer}`,
    address,
  };
}

const START = { event: 0, time: 0, live: 0, reserved: 0 };
const END = { event: data.events, time: data.micros };
const failedAt = ({ event, seconds }) => ({ event, time: Math.round(seconds * 1e6) });
const isLive = (block, event) => block.born.event <= event && !(block.freed?.event <= event);

// With every block at hand, the level after every event follows from them.
function exactPoints(blocks, samples) {
  const changes = blocks.flatMap(({ born, freed, size }) =>
    freed
      ? [
          [born, size],
          [freed, -size],
        ]
      : [[born, size]],
  );
  changes.sort(([a, rise], [b, other]) => a.event - b.event || rise - other);
  let live = 0;
  return changes.map(([{ event, time }, change]) => {
    live += change;
    const { reserved } = samples[leading(samples, (sample) => sample.event < event)];
    return { event, time, live, reserved: Math.max(reserved, live) };
  });
}

const kinds = data.kinds.map((kind) => {
  const blocks = kind.blocks.map(readBlock);
  const samples = kind.samples.map(([event, time, live, reserved]) => ({
    event,
    time,
    live,
    reserved,
  }));
  const isWhole = blocks.length === kind.allocations;
  const points = [START, ...(isWhole ? exactPoints(blocks, samples) : samples)];
  points.push({ ...points.at(-1), ...END });
  const failures = data.failures.filter(({ residency }) => residency === kind.name);
  for (const failure of failures) {
    const at = leading(points, ({ event }) => event < failure.event);
    const reserved = Math.max(points[at - 1].reserved, failure.live_bytes);
    points.splice(at, 0, { ...failedAt(failure), live: failure.live_bytes, reserved });
  }
  return { ...kind, blocks, points, failures };
});

const pointAt = (kind, event) => kind.points[leading(kind.points, (p) => p.event <= event) - 1];
const when = ({ event, time }) => `event ${integer(event)}${hasTime ? ` · ${duration(time)}` : ""}`;

const PALETTE = [
  "#4c7fe0",
  "#f0a03c",
  "#35b5a0",
  "#e2626b",
  "#9a74d9",
  "#7fb84e",
  "#e583bd",
  "#4db7e0",
  "#d6bf3e",
  "#b0805c",
  "#5d63b8",
  "#2f8a6a",
];
// Later groups get paler colours, so that none is taken for one of the largest.
function colourFor(rank) {
  const channel = (turn) => 172 + 32 * Math.cos(rank * 2.4 + (turn * 2 * Math.PI) / 3);
  return (
    PALETTE[rank] ?? `#${[0, 1, 2].map((turn) => Math.round(channel(turn)).toString(16)).join("")}`
  );
}

// Neighbours of one colour differ a little in shade, so that each block can be seen.
const shadesOf = (colour) =>
  [0, 0.14, 0.05, 0.2, 0.09].map((lightness) => {
    const rgb = channels(colour).map((c) => Math.round(c + (255 - c) * lightness));
    return { css: `rgb(${rgb})`, body: pixel(rgb), edge: pixel(rgb.map((c) => c * 0.86)) };
  });

const OTHER_COLOUR = "#98a2b3";
const LIFETIMES = ["under 10 events", "10 to 99 events", "100 to 999 events"];

// The ways to group blocks. The first four name them as `peak_holders` does, in its order.
const GROUPS = {
  tag: (block) => block.tag,
  stream: (block) => block.stream,
  thread: (block) => block.thread,
  size: (block) => `${block.size} B`,
  lifetime: ({ born, freed }) => {
    if (!freed) return "never freed";
    return LIFETIMES[String(freed.event - born.event).length - 1] ?? "1,000+ events";
  },
};

const state = {
  kind: kinds[0],
  group: "tag",
  axis: "event",
  // The part of the axis that is in view, or null for all of it.
  range: null,
  // The moment that the heap and the tables show.
  event: 0,
  filter: "",
  // The name of the one group that is shown, or null.
  only: null,
  // These follow from the above: see `colourBlocks` and `filterBlocks`.
  shown: [],
  colours: new Map(),
};

const groupOf = (block) => GROUPS[state.group](block);
const colourOf = (name) => state.colours.get(name) ?? OTHER_COLOUR;
const isFiltered = () => state.only !== null || state.filter !== "";
const shownNow = () => state.shown.filter((block) => isLive(block, state.event));

// Blocks by group, the largest first.
function holdersAmong(blocks) {
  const holders = new Map();
  for (const block of blocks) {
    const name = groupOf(block);
    if (!holders.has(name)) holders.set(name, { name, live_blocks: 0, live_bytes: 0 });
    holders.get(name).live_blocks += 1;
    holders.get(name).live_bytes += block.size;
  }
  return [...holders.values()].sort((a, b) => b.live_bytes - a.live_bytes);
}

// A block must meet every term: a bound on its size, or some text in one of its names.
function parseFilter(text) {
  const tests = [];
  const bound = /(?<=^|\s)([<>])(=?)\s*(\d*\.?\d+)\s*(?:([kmgt])(i?)b?|b)?(?=\s|$)/g;
  const words = text.toLowerCase().replace(bound, (whole, side, equal, number, prefix, binary) => {
    const base = !binary && whole.endsWith("b") ? 1000 : 1024;
    const limit = number * base ** (prefix ? "kmgt".indexOf(prefix) + 1 : 0);
    tests.push(({ size }) => (size === limit ? equal : size > limit === (side === ">")));
    return "";
  });
  for (const word of words.split(/\s+/).filter(Boolean)) {
    tests.push(
      ({ tag, stream, thread, pointer }) =>
        tag.toLowerCase().includes(word) ||
        [stream, thread.toLowerCase()].includes(word) ||
        (word.length > 4 && pointer.startsWith(word)),
    );
  }
  return (block) => tests.every((test) => test(block));
}

// The peak's largest holders get the first colours.
function colourBlocks() {
  const { blocks, peak_event } = state.kind;
  const atPeak = holdersAmong(blocks.filter((block) => isLive(block, peak_event)));
  const names = new Set([...atPeak, ...holdersAmong(blocks)].map(({ name }) => name));
  state.colours = new Map([...names].map((name, rank) => [name, colourFor(rank)]));
  const shades = new Map([...state.colours].map(([name, colour]) => [name, shadesOf(colour)]));
  for (const block of blocks) {
    const choices = shades.get(groupOf(block));
    block.shade = choices[block.index % choices.length];
  }
}

function filterBlocks() {
  const [matches, { kind, only }] = [parseFilter(state.filter), state];
  state.shown = kind.blocks.filter((b) => matches(b) && (only === null || only === groupOf(b)));
}

function describeBlock(block) {
  const { size, born, freed } = block;
  const name = shorten(printable(block.tag));
  const life = freed && counted(freed.event - born.event, "event");
  return [
    element("b", {}, swatch(colourOf(groupOf(block))), name),
    [
      ["size", `${bytes(size)} (${integer(size)} B)`],
      ["allocated", when(born)],
      ["freed", freed ? when(freed) : "never"],
      ...(freed
        ? [["lived", hasTime ? `${life} · ${duration(freed.time - born.time)}` : life]]
        : []),
      ["recorded at", block.pointer],
      ["stream", block.stream],
      ["thread", shorten(printable(block.thread))],
    ],
  ];
}
