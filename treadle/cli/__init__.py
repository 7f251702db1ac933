"""The `treadle` command."""

import io
import sys
from importlib import import_module

import typer

from treadle.errors import InputError, TreadleError

#: Each is the function of that name in the module of that name, which imports what is heavy only when it runs.
COMMANDS = [
    "bench",
    "build",
    "devices",
    "route",
    "show",
    "run",
    "suite",
    "tune",
]


def _overview() -> None:
    """Compose compute kernels from motifs, for CPUs and GPUs."""


def main(arguments: list[str] | None = None) -> None:
    """Always ends in SystemExit: 0 for success, 1 for a failure, 2 for wrong use or bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path may hold letters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(callback=_overview, add_completion=False, rich_markup_mode=None)
    for name in COMMANDS:
        app.command()(getattr(import_module(f"treadle.cli.{name}"), name))
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        sys.exit(typer.main.get_command(app).main(arguments, "treadle", standalone_mode=False) or 0)
    except TreadleError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except typer.TyperException as error:
        print(f"error: {error.format_message()}\nSee treadle --help.", file=sys.stderr)
        sys.exit(2)
