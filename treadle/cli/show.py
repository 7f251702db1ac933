"""`treadle show`."""

from typing import Annotated

from typer import Option

from treadle.cli import options
from treadle.errors import InputError


def show(
    op: options.Op,
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    size: options.Sizes = None,
    weight: options.WeightFormat = None,
    dtype: options.DataType = None,
    variant: options.Variant = "plain",
    family: options.Family = None,
    precision: options.Precision = None,
    target: options.TargetName = "host",
    manifest: options.ManifestFile = None,
    ir: Annotated[bool, Option("--ir", help="Also print the traced statements.")] = False,
    asm: Annotated[bool, Option("--asm", help="Also print the assembly.")] = False,
) -> None:
    """Print each kernel that an op launches, with its registers and spills."""
    if ir and asm:
        raise InputError("choose one of --ir and --asm")
    from treadle.manifest.building import tuned_target
    from treadle.manifest.listing import listing_of, resources
    from treadle.manifest.questions import describe_call
    from treadle.runtime import trace_schedule
    from treadle.targets import Module

    call = describe_call(
        op, options.dimensions(size, m=m, n=n, k=k), weight, dtype, variant, family, precision, manifest
    )
    chip = tuned_target(target)
    launches = call.plan(chip).launches
    print(f"{call} on {chip.name}: {len(launches)} launch{'es' * (len(launches) != 1)}")
    for launch in launches:
        module = Module.of(kernel := trace_schedule(launch.schedule, chip), chip)
        print(f"\n{module.name}: {launch.label}".removesuffix(": "))
        if ir or asm:
            print(kernel if ir else listing_of(module).binary().decode())
        block = f"{module.threads} threads, " * chip.is_gpu
        print(f"  {block}{module.shared_bytes} bytes of shared memory, {resources(module)}")
