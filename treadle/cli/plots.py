"""The --plot option."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from treadle.errors import InputError

_KINDS = (".png", ".svg", ".pdf")

Plot = Annotated[Path | None, Option("--plot", metavar="FILE", help="Also draw a chart: .png, .svg or .pdf.")]


def check_plot(path: Path | None) -> None:
    if path and (path.suffix.lower() not in _KINDS or not path.parent.is_dir() or path.is_dir()):
        raise InputError(f"--plot {path} must be a {', '.join(_KINDS)} file in a folder that exists")
    if path and not find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: pip install 'treadle[plot]'")
