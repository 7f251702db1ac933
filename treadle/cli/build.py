"""`treadle build`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from treadle.cli import options
from treadle.errors import DeviceError, InputError

if TYPE_CHECKING:
    from treadle.lang import Target


def build(
    manifest: Annotated[Path | None, Argument(metavar="MANIFEST", help="Default: the shipped manifest.")] = None,
    target: Annotated[list[str] | None, Option(metavar="T", help="May be repeated. Default: this machine's.")] = None,
    pattern: Annotated[str | None, Option("--filter", metavar="REGEX", help="Build the ops whose names match.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the kernels, their assembly and an index.")] = None,
    check: Annotated[bool, Option("--check", help="Also run each kernel, and print its error and speed.")] = False,
    model: options.ModelName = None,
    quantize: options.Quantize = None,
    context: Annotated[int | None, Option(metavar="N", min=1, help="The model's longest text. Default: 4096.")] = None,
    routes: options.RoutesFile = None,
) -> None:
    """Compile a manifest's kernels into the cache or into a bundle, or a model's into the cache."""
    options.only_with("--model", model, quantize=quantize, context=context)
    if model and (manifest or pattern or out or check):
        raise InputError("--model takes no MANIFEST, --filter, --out or --check. `treadle suite --model` checks one.")
    from treadle.manifest import read_manifest
    from treadle.manifest.building import device_for, plan_all, tuned_target
    from treadle.manifest.bundling import Bundling, check_destination
    from treadle.runtime import best_device
    from treadle.targets import compile_all

    listed = read_manifest(manifest)
    entries, names = listed.matching(pattern), list(dict.fromkeys(target or ["host", best_device().target.name]))
    targets = list(map(tuned_target, names))
    if model:
        with options.tuned_routes(routes):
            return _build_model(model, quantize, context or 4096, targets)
    if out:
        check_destination(out, listed.files)
    try:
        devices = [device_for(name) for name in names if check]
    except DeviceError as error:
        raise DeviceError(f"--check needs the hardware: {error}\n`treadle suite --device sim:T` needs none.") from None
    with options.tuned_routes(routes):
        builds = [plan_all(entries, chip) for chip in targets]
    for built in builds:
        with progress(f"tracing for {built.target.name}", len(built.schedules)) as advance:
            built.trace(advance)
    bundling = Bundling(builds, out) if out else None
    if check or not bundling:
        modules = {module.key: module for built in builds for module in built.modules.values()}
        with progress("compiling", len(modules)) as advance:
            binaries = compile_all(modules.values(), advance)
    failures = 0
    for built, device in zip(builds, devices):
        from treadle.suite.checking import check_build

        device.adopt({schedule: (module, binaries[module.key]) for schedule, module in built.modules.items()})
        with options.tuned_routes(routes):
            failures += check_build(built, device, lambda line: print(line, flush=True))
    if failures:
        print(f"{failures} failed{', so the bundle was not written' * bool(out)}")
        raise Exit(1)
    if bundling:
        with progress("writing", len({module.key for module in bundling.missing.values()})) as advance:
            bundling.write(advance)
        print(f"wrote {len(bundling.missing)} new files to {out}")
    for built in builds:
        kernels = len({module.key for module in built.modules.values()})
        print(f"{built.target.name}: {kernels} kernels for {len(entries)} ops{', 0 failed' * check}")


def _build_model(model: str, quantize: str | None, context: int, targets: list[Target]) -> None:
    from treadle.models.checkpoint import open_checkpoint
    from treadle.models.planning import plans_of_model
    from treadle.runtime import Schedule, pool, trace_schedule
    from treadle.targets import Module, compile_all

    checkpoint = open_checkpoint(model)
    for chip in targets:
        schedules: dict[Schedule, None] = dict.fromkeys(() if chip.is_gpu else pool.SCHEDULES)
        with progress(f"planning for {chip.name}", None) as advance:
            for plan in plans_of_model(checkpoint, quantize, chip, context):
                schedules |= dict.fromkeys(plan.schedules)
                advance()
        with progress("tracing and compiling", None) as advance:
            binaries = compile_all((Module.of(trace_schedule(each, chip), chip) for each in schedules), advance)
        print(f"{chip.name}: {len(binaries)} kernels for {model}")


@contextmanager
def progress(doing: str, total: int | None) -> Iterator[Callable[..., None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        task = progress.add_task(doing, total=total)
        yield lambda *_: progress.advance(task)
