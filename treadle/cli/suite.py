"""`treadle suite`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from treadle.cli import options
from treadle.suite.settings import DEFAULT_TIMEOUT, Output, Settings


def suite(
    paths: Annotated[list[Path] | None, Argument(metavar="PATH", help="Pytest files or folders.")] = None,
    list_only: Annotated[bool, Option("--list", help="Print the cases, each tagged host or device.")] = False,
    pattern: Annotated[str | None, Option("--filter", metavar="REGEX", help="Run cases whose names match.")] = None,
    case: Annotated[list[str] | None, Option(metavar="NAME", help="Run this case. May be repeated.")] = None,
    jobs: Annotated[int | None, Option(metavar="N", help="Cases at a time. Default: one per core, up to 16.")] = None,
    output: Annotated[Output, Option(help="Which cases' output to show.")] = Output.FAILED,
    device: Annotated[
        list[str] | None, Option(metavar="D", help="cpu (the default), cuda, hip or sim:TARGET. May be repeated.")
    ] = None,
    timeout: Annotated[float, Option(metavar="S", help="The time limit of each case.")] = DEFAULT_TIMEOUT,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write the results as JUnit XML.")] = None,
    manifest: Annotated[Path | None, Option(metavar="FILE", help="Default: the shipped manifest.")] = None,
    model: options.ModelName = None,
    quantize: options.Quantize = None,
    full: Annotated[bool, Option("--full", help="Every kernel case, not a pairwise covering set.")] = False,
    seed: Annotated[int, Option(metavar="N", help="The seed of the cases' random inputs.")] = 0,
    tx: Annotated[
        list[str] | None, Option(metavar="SPEC", help="Workers by xdist transport, as in 4*ssh=HOST. May be repeated.")
    ] = None,
) -> None:
    """Run the manifest's kernel cases, or the pytest files under the PATHs, each case in a process of its own."""
    settings = Settings(
        paths=paths or (),
        list_only=list_only,
        pattern=pattern,
        cases=case or (),
        jobs=jobs,
        output=output,
        devices=device or (),
        timeout=timeout,
        junit=junit,
        manifest=manifest,
        model=model,
        quantize=quantize,
        full=full,
        seed=seed,
        transports=tx or (),
    )
    from treadle.suite.runner import run

    raise typer.Exit(run(settings))
