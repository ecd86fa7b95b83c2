"""`strida ops` and `strida devices`."""

from collections.abc import Iterable, Sequence

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

import strida as sd
from strida import compiler
from strida.core.text import printable
from strida.tensor.devices import BACKENDS, search


def ops() -> None:
    """List the operators, what their gradients read, and the devices with a kernel for them."""
    headings = ["Operator", "Summary", "Gradient reads", "Kernels"]
    print_table(headings, (_describe(sd.ops.get(name)) for name in sd.ops.names()))


def devices() -> None:
    """List the devices that this process can use, and say why a back end is missing."""
    print_table(["Device", "Description"], ([d.name, d.description] for d in sd.devices()))
    for backend in BACKENDS:
        if obstacle := search(backend).obstacle:
            typer.echo(f"No {backend} device: {obstacle}")


def _describe(operator: sd.ops.Operator) -> list[str]:
    reads = ", ".join(sorted(operator.grad_needs))
    kernels = ", ".join(
        device.name for device in sd.devices() if compiler.compiles(operator.name, device)
    )
    return [operator.name, operator.summary, reads or "-", kernels or "-"]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(
        Column(headings[0], no_wrap=True),
        *(Column(heading, overflow="fold") for heading in headings[1:]),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def print_line(text: str) -> None:
    typer.echo(printable(text))
