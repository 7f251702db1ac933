"""The tables of a manifest, as they are written."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from treadle.errors import InputError, unknown

VERSION = 1
KINDS = ("array", "gain", "weight", "cache", "indices", "destinations")
#: The dimension that counts tokens, the variant with no options, and the format of a weight that is a plain array.
TOKENS, PLAIN, ARRAY = "m", "plain", "array"
#: The argument that every op takes besides its own: the array for its result.
OUT = "out"

SIZE_LIMIT = 1 << 30
Count = Annotated[int, Meta(ge=0, lt=SIZE_LIMIT)]
#: A number, a dimension's name, or a list of those, which stands for their product.
Extent = Count | str | list[Count | str]
Option = bool | int | float | str


class Argument(Struct, frozen=True):
    shape: list[Extent]
    kind: str = "array"
    dtype: str | None = None
    optional: bool = False
    below: Count | str | None = None
    used: Count | str | None = None


class Build(Struct, frozen=True):
    sizes: dict[str, Count] = {}
    any: tuple[str, ...] = (TOKENS,)
    formats: list[str] | None = None
    dtypes: list[str] | None = None
    variants: tuple[str, ...] = (PLAIN,)


class OpTable(Struct, frozen=True):
    source: str
    arguments: dict[str, Argument]
    like: str | None = None
    reference: str | None = None
    formats: list[str] | None = None
    dtypes: tuple[str, ...] = ("f32", "f16", "bf16")
    routes: list[str] | None = None
    variants: dict[str, dict[str, Option]] = {}
    tokens: list[Count] | None = None
    shapes: list[dict[str, Count]] | None = None
    build: list[Build] = []


class ManifestTable(Struct, frozen=True):
    version: int
    extends: str | None = None
    imports: list[str] = []
    ops: dict[str, dict[str, Any]] = {}


def convert[Table: Struct](table: Any, kind: type[Table], where: str) -> Table:
    """Checks keys first, since msgspec does not suggest the right one."""
    _check_keys(table, kind, where)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}".replace("`$.", "`")) from None


def _check_keys(table: Any, kind: type[Struct], where: str) -> None:
    if not isinstance(table, dict):
        return
    for key, value in table.items():
        if key not in kind.__struct_fields__:
            raise InputError(f"{where}: {unknown('key', key, kind.__struct_fields__)}")
        if key == "arguments" and isinstance(value, dict):
            for name, argument in value.items():
                convert(argument, Argument, f"{where}.arguments.{name}")
        elif key == "build" and isinstance(value, list):
            for build in value:
                _check_keys(build, Build, f"{where}.build")
