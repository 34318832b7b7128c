// Who holds the memory at the chosen moment.

const MAX_ROWS = 100;

function fillTable(table, titles, rows) {
  const head = element("tr", {}, ...titles.map((title) => element("th", {}, title)));
  table.replaceChildren(element("thead", {}, head), element("tbody", {}, ...rows));
}

// A row that the pointer or the keyboard can choose.
function tableRow(colour, name, cells, choose) {
  const first = element("td", {}, swatch(colour), element("bdi", {}, printable(name)));
  const onkeydown = ({ key }) => key === "Enter" && choose();
  const others = cells.map((cell) => element("td", {}, cell));
  return element("tr", { tabIndex: 0, onclick: choose, onkeydown }, first, ...others);
}

// Every group keeps its row while one is shown alone, so that another can be chosen.
function holdersNow() {
  const { kind, event, group, filter } = state;
  const exact = kind.peak_holders[Object.keys(GROUPS).indexOf(group)];
  if (exact && event === kind.peak_event && !filter) return exact;
  const matches = parseFilter(filter);
  return holdersAmong(kind.blocks.filter((block) => isLive(block, event) && matches(block)));
}

function drawHolders(choose) {
  const [holders, { live }] = [holdersNow(), pointAt(state.kind, state.event)];
  const rows = holders.slice(0, MAX_ROWS).map(({ name, live_blocks, live_bytes }) => {
    const meter = element("i");
    meter.style.background = colourOf(name);
    meter.style.width = percent(live_bytes, holders[0].live_bytes);
    const bar = element("span", { className: "meter" }, meter);
    const cells = [integer(live_blocks), bytes(live_bytes), percent(live_bytes, live), bar];
    const label = state.group === "size" ? `${bytes(parseInt(name))} each` : name;
    const row = tableRow(colourOf(name), label, cells, () => choose(name));
    row.setAttribute("aria-selected", name === state.only);
    return row;
  });
  fillTable(
    $("holders"),
    [$("group").selectedOptions[0].text, "blocks", "live", "share", ""],
    rows,
  );
}

function drawBlocks(choose, hover) {
  const largest = shownNow().sort((a, b) => b.size - a.size);
  const rows = largest.slice(0, MAX_ROWS).map((block) => {
    const { size, pointer, stream, thread, born, freed } = block;
    const cells = [bytes(size), pointer, stream, shorten(printable(thread), 200), when(born)];
    cells.push(freed ? when(freed) : "never");
    const row = tableRow(colourOf(groupOf(block)), block.tag, cells, () => choose(block));
    row.onpointerenter = () => hover(block);
    row.onpointerleave = () => hover(null);
    return row;
  });
  const titles = ["tag", "size", "recorded at", "stream", "thread", "allocated", "freed"];
  fillTable($("blocks"), titles, rows);
}
