"""Draws docs/speed.svg from the tables in docs/performance.md that set a model beside llama.cpp."""

from __future__ import annotations

from html import escape
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parent.parent / "docs"
#: The chart's rows. Every model's plain decode and short prefill would be too many to read at a glance.
_WORKS = ("decode", "prefill 512")
_WIDTH, _LABELS, _LONGEST, _PITCH = 720, 270, 330, 18


class Figure(NamedTuple):
    machine: str
    model: str
    work: str
    rate: str
    ratio: float


def read_figures(page: str) -> list[Figure]:
    """A table's machine is the second-level heading above it. An empty first cell repeats the model above."""
    figures, machine, model, columns = [], "", "", list[str]()
    for line in page.splitlines():
        machine = line.removeprefix("## ") if line.startswith("## ") else machine
        cells = [cell.strip(" *†") for cell in line.strip().strip("|").split("|")] if line.startswith("|") else []
        if not cells or not columns:
            columns = cells
        elif {"Model", "Work", "llama.cpp", "Ratio"} <= set(columns) and not cells[0].startswith("-"):
            row, model = dict(zip(columns, cells)), cells[0] or model
            figures.append(Figure(machine, model, row["Work"], cells[2], float(row["Ratio"].removesuffix("x"))))
    return figures


def _text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{escape(words)}</text>'


def draw(figures: list[Figure]) -> str:
    shown = [figure for figure in figures if figure.work in _WORKS]
    if not shown:
        raise SystemExit("performance.md has no table with the columns Model, Work, llama.cpp and Ratio")
    unit, y, bold = _LONGEST / max(figure.ratio for figure in shown), 22, ' font-weight="bold"'
    parts = [_text(10, y, "Speed as a multiple of llama.cpp's (the dashed line), and tokens a second", bold)]
    for machine in dict.fromkeys(figure.machine for figure in shown):
        parts.append(_text(10, y := y + _PITCH + 8, machine, bold))
        for figure in (figure for figure in shown if figure.machine == machine):
            y, length, colour = y + _PITCH, unit * figure.ratio, ("#2b6cb0", "#dd8a2e")[_WORKS.index(figure.work)]
            parts += [
                _text(_LABELS - 8, y, f"{figure.model}, {figure.work}", ' text-anchor="end"'),
                f'<rect x="{_LABELS}" y="{y - 11}" width="{length:.0f}" height="14" fill="{colour}"/>',
                _text(_LABELS + length + 6, y, f"{figure.ratio:.2f}x ({figure.rate})"),
            ]
    parts.append(f'<path d="M{_LABELS + unit:.0f} 48V{y + 8}" stroke="#222" stroke-dasharray="4 3"/>')
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 16}" font-family="sans-serif"'
    background = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([f'<svg {frame} font-size="12">', background, *parts, "</svg>", ""])


if __name__ == "__main__":
    chart = draw(read_figures((DOCS / "performance.md").read_text(encoding="utf-8")))
    (DOCS / "speed.svg").write_text(chart, encoding="utf-8")
