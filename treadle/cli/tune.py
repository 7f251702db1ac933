"""`treadle tune`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from treadle.cli import options
from treadle.errors import DeviceError, InputError

if TYPE_CHECKING:
    from treadle.lang import Target
    from treadle.tuning.candidates import Candidate, Expansion
    from treadle.tuning.results import Files
    from treadle.tuning.trial import Outcome

#: Without a sweep, this many of each problem's likeliest settings are tried.
_USUAL_LIMIT = 12


def tune(
    op: options.Op,
    sweep: Annotated[Path | None, Option(metavar="FILE", help="A TOML sweep, or CK Tile's JSON.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="The routes file. Default: treadle-routes.toml.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the candidates, and compile nothing.")] = False,
    build_only: Annotated[bool, Option("--build-only", help="Compile the candidates. It needs no hardware.")] = False,
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    size: options.Sizes = None,
    weight: options.WeightFormat = None,
    dtype: options.DataType = None,
    variant: Annotated[str | None, Option(metavar="NAME", help="One of the op's variants in the manifest.")] = None,
    precision: options.Precision = None,
    layout: Annotated[str | None, Option(metavar="LETTERS", help="r or c for A and B, as in rcrr.")] = None,
    family: options.Family = None,
    overrides: Annotated[list[str] | None, Option("--set", metavar="NAME=A,B", help="A setting's values.")] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="The most candidates for a problem.")] = None,
    target: Annotated[str | None, Option(metavar="T", help="Default: that of this machine's best device.")] = None,
    device: Annotated[str | None, Option(metavar="D", help="Default: the one that runs the target.")] = None,
    jobs: Annotated[int | None, Option(min=1, metavar="N", help="Local workers. Default: one for each core.")] = None,
    timeout: Annotated[float, Option(min=0.001, metavar="S", help="The limit for one candidate.")] = 120,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    manifest: options.ManifestFile = None,
) -> None:
    """Compile, verify and time an op's candidate kernels, and save the fastest as routes."""
    from treadle.cli.build import progress
    from treadle.manifest import read_manifest
    from treadle.routing.tuned import routes_file, use_routes
    from treadle.targets.batch import usable_cores
    from treadle.tuning.candidates import expand
    from treadle.tuning.ck import ck_sweep
    from treadle.tuning.results import Files
    from treadle.tuning.sweep import Sweep, own_sweep, parse_override, read_file
    from treadle.tuning.trial import Trial
    from treadle.tuning.workers import cluster_runner, local_runner

    options.only_with("local workers, not --scheduler", not scheduler, jobs=jobs)
    wishes = (ck_sweep if sweep.suffix.lower() == ".json" else own_sweep)(read_file(sweep)) if sweep else Sweep()
    for text in overrides or ():
        wishes.override(*parse_override(text))
    named = {"weight": weight, "dtype": dtype, "variant": variant, "precision": precision, "layout": layout}
    given: dict[str, int | str | None] = {**options.dimensions(size, m=m, n=n, k=k), **named}
    wishes.problems |= {name: [value] for name, value in given.items() if value is not None}
    files = Files.beside(out or routes_file(), [*read_manifest(manifest).files, *filter(None, [sweep])])
    chip = _chip(target, device, needs_hardware=not (dry_run or build_only or scheduler))
    with use_routes(None):
        limit = limit or (None if wishes.settings else _USUAL_LIMIT)
        expansion = expand(op, manifest and manifest.resolve(), wishes, chip, family, limit)
    _describe(expansion, wishes.notes, chip, listing=dry_run)
    if dry_run:
        return
    candidates, outcomes = expansion.candidates, {} if build_only else files.resumed()
    if len(waiting := [c for c in candidates if c.name not in outcomes]) < len(candidates):
        print(f"resuming: {len(candidates) - len(waiting)} are already done")
    with cluster_runner(scheduler) if scheduler else local_runner(min(jobs or usable_cores(), len(candidates))) as run:
        for measures in (False,) if build_only else (False, True):
            with progress("measuring" if measures else "compiling", len(waiting)) as advance:
                for outcome in run([Trial(c, chip.name, device, timeout, measures) for c in waiting]):
                    outcomes[outcome.name] = outcome
                    if outcome.status != "built" and not build_only:
                        files.note(outcome)
                    advance()
            waiting = [candidate for candidate in waiting if outcomes[candidate.name].status == "built"]
    for outcome in (outcomes[candidate.name] for candidate in candidates if outcomes[candidate.name].detail):
        print(f"{outcome.status}: {outcome.name}: {outcome.detail}")
    if not build_only:
        _save(files, candidates, outcomes, chip)
    print(", ".join(f"{n} {status}" for status, n in Counter(outcomes[c.name].status for c in candidates).items()))
    if {c.key for c in candidates} - {c.key for c in candidates if not outcomes[c.name].detail}:
        print("a problem has no candidate that passed")
        raise Exit(1)


def _chip(target: str | None, device: str | None, needs_hardware: bool) -> Target:
    from treadle.manifest.building import device_for, tuned_target
    from treadle.runtime import best_device, open_device

    if device or not target:
        chip = (open_device(device) if device else best_device()).target
        if target not in (None, chip.name):
            raise InputError(f"--device {device} is {chip.name}, not {target}")
        return chip
    try:
        return device_for(target).target if needs_hardware else tuned_target(target)
    except DeviceError as error:
        raise DeviceError(f"timing needs the hardware: {error}\n--dry-run and --build-only need none.") from None


def _describe(expansion: Expansion, notes: list[str], chip: Target, listing: bool) -> None:
    for note in notes:
        print(f"note: {note}")
    for candidate in expansion.candidates if listing else ():
        print(f"{candidate.name}  {candidate.description}")
    print(f"{len(expansion.candidates)} candidates for {chip.name}, {expansion.rejected.total()} rejected")
    for reason, count in expansion.rejected.most_common():
        print(f"{count:8}  {reason}", flush=True)


def _save(files: Files, candidates: list[Candidate], outcomes: dict[str, Outcome], chip: Target) -> None:
    from treadle.routing.tuned import VARIABLE, Winner, chip_of, routes_file
    from treadle.tuning.results import ranked

    by_route = ranked(candidates, outcomes)
    rankings = list(by_route.values())
    timed = {c.route_key: c.problem for c in candidates if outcomes[c.name].microseconds is not None}
    for key in sorted(timed.keys() - by_route.keys()):
        print(f"{timed[key]}: no setting passed on every problem that shares this route, so it keeps its default")
    files.write_table(candidates, outcomes)
    if rankings:
        bests = [ranking[0] for ranking in rankings]
        files.write_routes(
            Winner(c.route_key, c.problem, chip_of(chip), c.edge, dict(c.setting), c.name, round(time, 2))
            for time, c in bests
        )
        for time, best in bests:
            print(f"{best.problem}: {time:.1f} us by {best.edge}, {best.description}")
        plotted = f" and {files.plot}" if files.write_plot(rankings) else "; a plot needs treadle[plot]"
        print(f"wrote {files.routes}, {files.table}{plotted}")
        if files.routes.resolve() != routes_file().resolve():
            print(f"to use the routes, pass --routes {files.routes} or set {VARIABLE}")
    else:
        print(f"wrote {files.table}; {'' if timed else 'nothing was timed, so '}no route is saved")
    files.progress.unlink(missing_ok=True)
