// What a reader can do to the page and see on it. Places are fractions of a canvas.

const byId = (id) => document.getElementById(id);
const text = (id) => byId(id).innerText;
const column = (id, index) =>
  [...byId(id).tBodies[0].rows].map((row) => row.cells[index].textContent);

// The names in a table of which any part lies outside their cell.
function clipped(id) {
  const isClipped = ({ cells: [cell] }) =>
    cell.lastChild.getBoundingClientRect().right > cell.getBoundingClientRect().right;
  return [...byId(id).tBodies[0].rows].filter(isClipped).map((row) => row.cells[0].textContent);
}

function point(id, type, x, y) {
  const { left, top, width, height } = byId(id).getBoundingClientRect();
  const place = { clientX: left + x * width, clientY: top + y * height };
  byId(id).dispatchEvent(new PointerEvent(type, place));
}

function hover(id, x, y) {
  point(id, "pointermove", x, y);
  return byId("tip").hidden ? "" : text("tip");
}

// With no distance it is a click.
function drag(id, from, to) {
  point(id, "pointerdown", from, 0.5);
  point(id, "pointermove", to, 0.5);
  point(id, "pointerup", to, 0.5);
}

function enter(id, value) {
  byId(id).value = value;
  for (const type of ["input", "change"]) byId(id).dispatchEvent(new Event(type));
}

// Text and rules are grey, so they do not count.
function colourCount(id) {
  const { data } = byId(id).getContext("2d").getImageData(0, 0, byId(id).width, byId(id).height);
  const isVivid = (word, at) =>
    data[4 * at + 3] === 255 && Math.abs(data[4 * at] - data[4 * at + 2]) > 40;
  return new Set(new Uint32Array(data.buffer).filter(isVivid)).size;
}

// The JSON has no character that printing the document would change.
function leave(work) {
  let result = null;
  try {
    result = work();
  } catch (error) {
    errors.push(error.stack);
  }
  const escape = (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const json = JSON.stringify({ errors, result }).replace(/[<>&\u00a0]/g, escape);
  document.body.appendChild(document.createElement("output")).textContent = json;
}
