// Figures as text, and small helpers for elements and canvases.

const $ = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const integer = new Intl.NumberFormat("en-US").format;
const counted = (count, noun) => `${integer(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

function bytes(value) {
  const unit = clamp(Math.floor(Math.log2(value) / 10), 0, UNITS.length - 1);
  return `${Number((value / 1024 ** unit).toPrecision(4))} ${UNITS[unit]}`;
}

function duration(micros, digits = 4) {
  const [scale, unit] = micros >= 1e6 ? [1e6, "s"] : micros >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return micros ? `${Number((micros / scale).toPrecision(digits))} ${unit}` : "0 s";
}

// Control characters and those that turn the direction of text are spelt out.
function printable(name) {
  const spell = (c) => `\\u{${c.codePointAt(0).toString(16)}}`;
  return name.replace(/[\p{Cc}\p{Bidi_Control}]/gu, spell);
}

// For text that has no room to wrap and scroll, as a table's first column has.
const shorten = (text, most = 1000) => (text.length > most ? `${text.slice(0, most)}…` : text);

// Strings among the children become text nodes, and never markup.
function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function swatch(colour) {
  const key = element("i", { className: "key" });
  key.style.background = colour;
  return key;
}

const theme = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const channels = (colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
// An opaque colour as the one 32-bit word that it is in an image.
const pixel = (rgb) => new Uint32Array(Uint8Array.of(...rgb, 255).buffer)[0];
const pixelRatio = () => Math.min(devicePixelRatio, 2);

// Clears a canvas, and returns its context and size in CSS pixels.
function blank(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  canvas.width = Math.round(width * pixelRatio());
  canvas.height = Math.round(height * pixelRatio());
  const pen = canvas.getContext("2d");
  pen.scale(pixelRatio(), pixelRatio());
  pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
  pen.textBaseline = "middle";
  return [pen, width, height];
}

// Each part is a title, or a list of labelled values.
function showTip(event, ...parts) {
  const pair = ([label, value]) => [element("dt", {}, label), element("dd", {}, value)];
  const list = (part) => (Array.isArray(part) ? element("dl", {}, ...part.flatMap(pair)) : part);
  const tip = $("tip");
  tip.replaceChildren(...parts.map(list));
  tip.hidden = false;
  tip.style.left = "0";
  const place = (at, size, room) => Math.max(0, at + 16 + size > room ? at - 16 - size : at + 16);
  tip.style.top = `${place(event.clientY, tip.offsetHeight, innerHeight)}px`;
  tip.style.left = `${place(event.clientX, tip.offsetWidth, innerWidth - 16)}px`;
}

// Tells hovers, clicks and drags apart. Each handler gets points in the canvas's CSS pixels.
function watchPointer(canvas, { hover, leave, click, drag, drop }) {
  let start = null;
  const at = (event) => {
    const { left, top } = canvas.getBoundingClientRect();
    return { x: event.clientX - left, y: event.clientY - top };
  };
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    start = { ...at(event), shift: event.shiftKey, moved: false };
    if (event.isTrusted) canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    const point = at(event);
    $("tip").hidden = true;
    if (!start) return hover(point, event);
    start.moved ||= Math.hypot(point.x - start.x, point.y - start.y) > 4;
    if (start.moved) drag(start, point);
  });
  canvas.addEventListener("pointerup", (event) => {
    if (start?.moved) drop(start, at(event));
    else if (start) click?.(start);
    start = null;
  });
  for (const type of ["pointerleave", "pointercancel"]) {
    canvas.addEventListener(type, () => {
      start = null;
      $("tip").hidden = true;
      leave();
    });
  }
}
