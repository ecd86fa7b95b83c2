"""The entry point: the list of commands, and the one place where errors become messages."""

import io
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.text import Text

import strida as sd
from strida.cli import compiling, downsample, listings, models, pool, pyramid
from strida.core.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(epilog=downsample.EXAMPLES)(downsample.downsample)
app.command(epilog=pyramid.EXAMPLES)(pyramid.pyramid)
app.command(epilog=pool.EXAMPLES)(pool.pool)
app.command()(models.run)
app.command()(models.profile)
app.command()(models.inspect)
app.command("compile")(compiling.compile_model)
app.command()(listings.ops)
app.command()(listings.devices)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"strida {sd.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A tensor engine that compiles its kernels on the spot."""


def main(arguments: Sequence[str] | None = None) -> None:
    # A pipe's encoding may lack the letters of a file's name, as it mostly does on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A batch system stops a job with this signal, and drafts should still be cleared away.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        # Expanding wildcards would take "out[1].npy" for "out1.npy", even in quotes.
        app(arguments, prog_name="strida", windows_expand_args=False)
    except (sd.StridaError, OSError) as error:
        _fail(str(error))
    except MemoryError as error:
        _fail(f"out of memory. {error}")
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _fail(message: str) -> NoReturn:
    # Text, not a string: rich would read the brackets in a file's name as markup.
    Console(stderr=True).print(
        Text.assemble(("error: ", "bold red"), printable(message)), soft_wrap=True
    )
    sys.exit(1)
