"""Markdown tables, printed row by row as they are measured, and the same figures as JSON."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

NAME_WIDTH = 52
FIGURE_WIDTH = 7


@dataclass(frozen=True)
class Row:
    name: str
    figures: dict[str, float]
    groups: Sequence[str]


@dataclass(frozen=True)
class Summary:
    ratio: str
    group: str
    geometric_mean: float
    worst: float
    worst_case: str


class Table:
    """The first row sets the columns. A table that gets no rows prints nothing.

    `ratios` names the columns to summarise, each with the function that finds its worst value:
    `min` for a speed-up and `max` for a cost.
    """

    def __init__(self, title: str, note: str, ratios: dict[str, Callable[..., Row]]) -> None:
        self.title, self.note, self.ratios = title, note, ratios
        self.rows: list[Row] = []

    def add(self, name: str, figures: dict[str, float], groups: Sequence[str] = ()) -> None:
        titles = ["Case".ljust(NAME_WIDTH), *(title.rjust(FIGURE_WIDTH) for title in figures)]
        if not self.rows:
            print(f"\n## {self.title}\n\n{self.note}\n")
            print_header(titles)
        self.rows.append(Row(name, figures, groups))
        print_cells(titles, [name, *map(format_figure, figures.values())])

    def summaries(self) -> list[Summary]:
        groups = {"all": self.rows}
        for group in dict.fromkeys(group for row in self.rows for group in row.groups):
            groups[group] = [row for row in self.rows if group in row.groups]
        return [
            self.summarise(ratio, group, rows)
            for ratio in self.ratios
            for group, rows in groups.items()
            if rows and ratio in rows[0].figures
        ]

    def summarise(self, ratio: str, group: str, rows: list[Row]) -> Summary:
        worst = self.ratios[ratio](rows, key=lambda row: row.figures[ratio])
        mean = statistics.geometric_mean(row.figures[ratio] for row in rows)
        return Summary(ratio, group, mean, worst.figures[ratio], worst.name)

    def print_summary(self) -> None:
        summaries = self.summaries()
        if not summaries:
            return
        titles = ["Summary".ljust(36), "Geometric mean", "  Worst", "Worst case".ljust(NAME_WIDTH)]
        print()
        print_header(titles)
        for line in summaries:
            figures = map(format_figure, (line.geometric_mean, line.worst))
            print_cells(titles, [f"{line.ratio}, {line.group}", *figures, line.worst_case])

    def as_json(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "note": self.note,
            "rows": [asdict(row) for row in self.rows],
            "summary": [asdict(line) for line in self.summaries()],
        }


class Report:
    def __init__(self) -> None:
        self._tables: list[Table] = []

    @property
    def tables(self) -> list[Table]:
        return [table for table in self._tables if table.rows]

    def table(
        self, title: str, note: str, ratios: dict[str, Callable[..., Row]] | None = None
    ) -> Table:
        self._tables.append(Table(title, note, ratios or {}))
        return self._tables[-1]

    def save(self, path: Path) -> None:
        tables = [table.as_json() for table in self.tables]
        path.write_text(json.dumps(tables, indent=2) + "\n", encoding="utf-8")


def milliseconds(seconds: dict[str, float]) -> dict[str, float]:
    return {f"{name} ms": value * 1e3 for name, value in seconds.items()}


def with_threads(title: str, threads: int) -> str:
    return f"{title}, {threads} thread{'s' if threads > 1 else ''}"


def format_figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    decimals = sum(0 < abs(value) < limit for limit in (100, 10, 1, 0.1, 0.01))
    return f"{value:.{decimals}f}"


def is_text_column(title: str) -> bool:
    """A title is padded on the side where its cells are."""
    return title.endswith(" ")


def print_header(titles: list[str]) -> None:
    rules = ["-" * (len(title) - 1) + ("-" if is_text_column(title) else ":") for title in titles]
    print_cells(titles, titles)
    print_cells(titles, rules)


def print_cells(titles: list[str], cells: list[str]) -> None:
    padded = (
        cell.ljust(len(title)) if is_text_column(title) else cell.rjust(len(title))
        for title, cell in zip(titles, cells, strict=True)
    )
    print(f"| {' | '.join(padded)} |", flush=True)
