"""The entry point: the list of commands, and the one place where errors become messages."""

import atexit
import gc
import importlib
import io
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.text import Text

import strida as sd
from strida.core.text import printable

COLLECTED_ALLOCATIONS = 50_000
# For each command, its module and its function.
COMMANDS = {
    "downsample": ("downsample", "downsample"),
    "pyramid": ("pyramid", "pyramid"),
    "pool": ("pool", "pool"),
    "run": ("models", "run"),
    "profile": ("models", "profile"),
    "inspect": ("models", "inspect"),
    "compile": ("compiling", "compile_model"),
    "ops": ("listings", "ops"),
    "devices": ("listings", "devices"),
}


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"strida {sd.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A tensor engine that compiles its kernels on the spot."""


def application(command: str | None) -> typer.Typer:
    """With only this command if it is one, since importing the others takes a tenth of a second."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in [command] if command in COMMANDS else COMMANDS:
        module = importlib.import_module(f"strida.cli.{COMMANDS[name][0]}")
        examples = getattr(module, "EXAMPLES", None)
        app.command(name, epilog=examples)(getattr(module, COMMANDS[name][1]))
    return app


def program() -> None:
    """`main`, for a process that ends with it."""
    # Imports make many objects and no garbage, and the last collection would look at all of them.
    gc.set_threshold(COLLECTED_ALLOCATIONS)
    atexit.register(gc.freeze)
    main()


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # A pipe's encoding may lack the letters of a file's name, as it mostly does on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A batch system stops a job with this signal, and drafts should still be cleared away.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        # Expanding wildcards would take "out[1].npy" for "out1.npy", even in quotes.
        app = application(arguments[0] if arguments else None)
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
