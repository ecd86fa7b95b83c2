"""Progress bars. They show only in a terminal, and leave nothing behind."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from strida.core.progress import LISTENER
from strida.core.text import printable


class _Bar:
    def __init__(self, progress: Progress) -> None:
        self.progress, self.total = progress, 0
        self.task = progress.add_task("Compiling", total=None)

    def expect(self, launches: int) -> None:
        self.total += launches
        self.progress.update(self.task, total=self.total)

    def advance(self) -> None:
        self.progress.advance(self.task)


def _progress() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def compiling() -> Iterator[None]:
    with _progress() as progress:
        token = LISTENER.set(_Bar(progress))
        try:
            yield
        finally:
            LISTENER.reset(token)


def show_tasks(title: str, total: int, running: Iterator[None]) -> None:
    with _progress() as progress:
        bar = progress.add_task(escape(printable(title)), total=total)
        for _ in running:
            progress.advance(bar)
