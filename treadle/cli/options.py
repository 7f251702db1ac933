"""The options with which several commands describe one call of an op."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from treadle.errors import InputError

Op = Annotated[str, Argument(metavar="OP", help="An op of the manifest.")]
M = Annotated[int | None, Option("--m", metavar="M", help="Tokens. Default: 1.")]
N = Annotated[int | None, Option("--n", metavar="N", help="The weight's rows.")]
K = Annotated[int | None, Option("--k", metavar="K", help="The width of the input.")]
Sizes = Annotated[list[str] | None, Option("--size", metavar="NAME=N", help="Another dimension. May be repeated.")]
WeightFormat = Annotated[str | None, Option("--weight", metavar="FORMAT", help="The format of the weights or cache.")]
DataType = Annotated[str | None, Option("--dtype", metavar="TYPE", help="The activations' type: f32, f16 or bf16.")]
Variant = Annotated[str, Option("--variant", metavar="NAME", help="One of the op's variants in the manifest.")]
Family = Annotated[str | None, Option("--route", metavar="FAMILY", help="Force a family of routes.")]
Precision = Annotated[str | None, Option("--precision", metavar="P", help="default or exact.")]
TargetName = Annotated[str, Option("--target", metavar="T", help="Any target, whether or not it is here.")]
ManifestFile = Annotated[Path | None, Option("--manifest", metavar="FILE", help="Default: the shipped manifest.")]
RoutesFile = Annotated[Path | None, Option("--routes", metavar="FILE", help="Default: treadle-routes.toml, if there.")]
ModelName = Annotated[
    str | None, Option("--model", metavar="MODEL", help="A model's file, folder or Hugging Face name.")
]
Quantize = Annotated[str | None, Option("--quantize", metavar="FORMAT", help="Convert the model's weights.")]


def only_with(needed: str, present: object, **given: object) -> None:
    """Refuses options that would be ignored."""
    for name, value in given.items():
        if value is not None and not present:
            raise InputError(f"--{name.replace('_', '-')} needs {needed}")


def tuned_routes(path: Path | None) -> AbstractContextManager[None]:
    from treadle.routing.tuned import use_routes

    return use_routes(path) if path else nullcontext()


def dimensions(written: list[str] | None, **named: int | None) -> dict[str, int]:
    sizes = {name: size for name, size in named.items() if size is not None}
    for text in written or ():
        name, _, size = text.partition("=")
        if not size.isdecimal() or name in sizes:
            raise InputError(f"--size {text} must give a dimension its one size, as in --size s=4096")
        sizes[name] = int(size)
    return sizes
