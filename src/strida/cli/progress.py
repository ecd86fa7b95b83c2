"""The bar that shows while kernels compile."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from strida.core.progress import LISTENER


class _Bar:
    def __init__(self, progress: Progress) -> None:
        self.progress, self.total = progress, 0
        self.task = progress.add_task("Compiling", total=None)

    def expect(self, launches: int) -> None:
        self.total += launches
        self.progress.update(self.task, total=self.total)

    def advance(self) -> None:
        self.progress.advance(self.task)


@contextmanager
def compiling() -> Iterator[None]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        token = LISTENER.set(_Bar(progress))
        try:
            yield
        finally:
            LISTENER.reset(token)
