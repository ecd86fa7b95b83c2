"""Draws the README's chart from the figures of a run.

Usage: python -m benchmarks.chart FIGURES.json docs/networks.svg
"""

import json
import sys
from pathlib import Path
from xml.sax.saxutils import escape

TABLES = ("Networks, 2 threads", "Other networks, 2 threads")
TITLE = "Speed over the faster of ONNX Runtime and OpenVINO (float32, batch 1, 2 threads)"
WIDTH, LEFT, TOP, ROW, UNIT = 640, 130, 40, 24, 220
WIN, LOSS = "#2b7bba", "#d1603d"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def chart(speed_ups: dict[str, float]) -> str:
    bottom, level = TOP + ROW * len(speed_ups), LEFT + UNIT
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(12, 22, TITLE)]
    for position, (name, ratio) in enumerate(speed_ups.items()):
        y, length, colour = TOP + ROW * position, ratio * UNIT, WIN if ratio >= 1 else LOSS
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="18" fill="{colour}"/>')
        parts.append(text(LEFT - 8, y + 14, name, "end"))
        parts.append(text(max(LEFT + length, level) + 6, y + 14, f"{ratio:.2f}"))
    parts.append(f'<path d="M{level} {TOP - 6}V{bottom}" stroke="black" stroke-dasharray="3"/>')
    parts.append(text(level, bottom + 16, "level with the peer", "middle"))
    size = f'width="{WIDTH}" height="{bottom + 28}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main(figures: str, picture: str) -> None:
    tables = [each for each in json.loads(Path(figures).read_bytes()) if each["title"] in TABLES]
    speed_ups = {row["name"]: row["figures"]["speed-up"] for each in tables for row in each["rows"]}
    Path(picture).write_text(chart(speed_ups), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
