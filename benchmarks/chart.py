"""Draw a chart of speed-ups, each the median of several runs of the benchmarks with `--json`."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

from benchmarks.report import with_threads


class Chart(NamedTuple):
    title: str
    tables: tuple[str, ...]


BOTH_PEERS = "the faster of ONNX Runtime and OpenVINO (float32, batch 1)"
CHARTS = {
    "networks": Chart(
        f"Speed over {BOTH_PEERS}", ("Networks", "Other networks", "Recent vision networks")
    ),
    "serving": Chart(
        "Speed over ONNX Runtime as shapes change (float32)",
        ("Decoding a token", "Decoding requests", "Streams"),
    ),
}
WIDTH, TOP, ROW, MARGIN, FIGURE, LETTER = 640, 40, 24, 12, 52, 7.5
WIN, LOSS = "#2b7bba", "#d1603d"


def median_speed_ups(runs: list[list[dict]], titles: list[str]) -> dict[str, float]:
    """A case that only some of the runs have gets the median of those."""
    figures = defaultdict(list)
    for table in (table for run in runs for table in run if table["title"] in titles):
        for row in table["rows"]:
            if "speed-up" in row["figures"]:  # A run without peers has none.
                figures[row["name"]].append(row["figures"]["speed-up"])
    return {name: statistics.median(each) for name, each in figures.items()}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(title: str, speed_ups: dict[str, float]) -> str:
    """Bars start at zero, and are scaled so that the longest one and the mark at 1 both fit."""
    left = 2 * MARGIN + round(LETTER * max(map(len, speed_ups)))
    unit = (WIDTH - left - FIGURE) / max(1.1, *speed_ups.values())
    bottom, level = TOP + ROW * len(speed_ups), round(left + unit)
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(MARGIN, 22, title)]
    for position, (name, ratio) in enumerate(speed_ups.items()):
        y, length, colour = TOP + ROW * position, ratio * unit, WIN if ratio >= 1 else LOSS
        parts.append(f'<rect x="{left}" y="{y}" width="{length:.0f}" height="18" fill="{colour}"/>')
        parts.append(text(left - 8, y + 14, name, "end"))
        parts.append(text(max(left + length, level) + 6, y + 14, f"{ratio:.2f}"))
    parts.append(f'<path d="M{level} {TOP - 6}V{bottom}" stroke="black" stroke-dasharray="3"/>')
    parts.append(text(level, bottom + 16, "level with the peer", "middle"))
    size = f'width="{WIDTH}" height="{bottom + 28}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("figures", nargs="+", type=Path, metavar="FIGURES.json")
    parser.add_argument("picture", type=Path, metavar="PICTURE.svg")
    parser.add_argument("--chart", choices=CHARTS, default="networks", help="default: networks")
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="default: 2")
    arguments = parser.parse_args()
    if arguments.picture.suffix != ".svg":  # Or a forgotten name would overwrite the last run.
        parser.error(f"the last file is the picture and must end in .svg, got {arguments.picture}")
    chart, threads = CHARTS[arguments.chart], arguments.threads
    titles = [with_threads(table, threads) for table in chart.tables]
    runs = [json.loads(path.read_bytes()) for path in arguments.figures]
    if not (speed_ups := median_speed_ups(runs, titles)):
        parser.error(f"no file has speed-ups under {' or '.join(map(repr, titles))}")
    picture = draw(with_threads(chart.title, threads), speed_ups)
    arguments.picture.write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    main()
