"""A dot plot on a logarithmic time axis, as SVG. It needs no package, so it runs anywhere."""

import math
from html import escape

# Okabe and Ito's palette, which survives colour blindness, with two greys and a wine.
COLOURS = (
    *("#d55e00", "#e69f00", "#0072b2", "#56b4e9", "#009e73"),
    *("#cc79a7", "#000000", "#bbbbbb", "#777777"),
    *("#f0e442", "#882255"),
)
WIDTH, LEFT, RIGHT, TOP, LINE = 900, 190, 860, 104, 19


def text(x: float, y: float, content: str, anchor: str = "start", size: int = 12) -> str:
    style = f'text-anchor="{anchor}" font-size="{size}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(content)}</text>'


def marker(x: float, y: float, name: str, colour: str) -> str:
    """Ours are diamonds, so that they stand out without colour."""
    if name.startswith("stratapool"):
        return f'<path d="M{x - 6:.1f} {y}l6 -6l6 6l-6 6z" fill="{colour}" fill-opacity=".85"/>'
    return f'<circle cx="{x:.1f}" cy="{y}" r="4" fill="{colour}" fill-opacity=".85"/>'


def decade_label(exponent: int) -> str:
    unit = min(max(exponent // 3, 0), 3)
    return f"{10.0 ** (exponent - 3 * unit):g} {('ns', 'µs', 'ms', 's')[unit]}"


def dot_plot(title: str, rows: dict[str, dict[str, float]]) -> str:
    """One line for each row, and on it one marker for each series' time in nanoseconds."""
    names = dict.fromkeys(name for row in rows.values() for name in row)
    colours = {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(names)}
    exponents = [math.log10(ns) for row in rows.values() for ns in row.values()]
    low, high = math.floor(min(exponents, default=0)), math.floor(max(exponents, default=0)) + 1
    bottom = TOP + LINE * len(rows)

    def across(exponent: float) -> float:
        return LEFT + (RIGHT - LEFT) * (exponent - low) / (high - low)

    shapes = ['<rect width="100%" height="100%" fill="white"/>', text(LEFT, 22, title, size=15)]
    for i, (name, colour) in enumerate(colours.items()):
        x, y = LEFT + 6 + i % 5 * 138, 42 + i // 5 * 18
        shapes += [marker(x, y, name, colour), text(x + 10, y + 4, name)]
    for exponent in range(low, high + 1):
        line = across(exponent)
        shapes.append(f'<path d="M{line:.1f} {TOP - 12}V{bottom - 6}" stroke="#ccc"/>')
        shapes += [text(line, y, decade_label(exponent), "middle") for y in (TOP - 17, bottom + 9)]
    for i, (label, row) in enumerate(rows.items()):
        y = TOP + LINE * i
        shapes.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#eee"/>')
        shapes.append(text(LEFT - 12, y + 4, label, "end"))
        for name, ns in reversed(row.items()):
            shapes.append(marker(across(math.log10(ns)), y, name, colours[name]))
    frame = f'viewBox="0 0 {WIDTH} {bottom + 20}" font-family="sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])
