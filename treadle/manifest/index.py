"""A bundle's `index.json`. It is plain data: nothing in it is unpickled, and its expressions are checked."""

from __future__ import annotations

import hashlib
import os
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from treadle.errors import InputError
from treadle.files import read_utf8
from treadle.manifest.schema import Option

INDEX, BUNDLE_VERSION, MOST_MEBIBYTES = "index.json", 1, 256
FileName = Annotated[str, Meta(pattern=r"^\w[\w-]*\.(o|ptx|s)\Z")]
Place = tuple[str, int]


class StoredKernel(Struct):
    name: str
    parameters: tuple[str, ...]
    threads: int
    shared_bytes: int
    code: FileName
    assembly: FileName
    sha256: str


class StoredLaunch(Struct):
    kernel: str
    blocks: int
    arguments: dict[str, tuple[Place | None, int]]
    label: str


class StoredPacking(Struct):
    #: The fields of the packing, the places of its weights among the arguments, and its kernels.
    packed: dict[str, Any]
    weights: tuple[int, ...]
    kernels: list[str]
    #: Tells the format that the kernels read from any other of its name.
    fingerprint: str


class StoredPlan(Struct):
    op: str
    #: The kinds of its arguments, and a call that it serves, for people to read.
    signature: str
    example: str
    symbols: list[Annotated[str, Meta(pattern=r"^s[0-9]+\Z")]]
    guards: list[str]
    sizes: list[str]
    launches: list[StoredLaunch]
    outputs: list[tuple[tuple[int, ...], str]]
    bins: list[list[int]]
    constants: list[tuple[str, list[int], bytes]]
    packings: list[StoredPacking]
    written: list[Place]
    checks: list[tuple[str, int, int | None, int, bool]]
    returns: Any


class StoredTarget(Struct):
    kind: str
    machine: tuple[str, str, str]
    kernels: dict[str, StoredKernel]
    #: The kernels of a CPU's thread pool.
    pool: list[str]
    plans: list[StoredPlan]


class StoredOp(Struct):
    parameters: list[str]
    defaults: dict[str, Option]
    #: What it was built for, for people to read.
    built: list[str]


class Index(Struct):
    version: int
    treadle: str
    ops: dict[str, StoredOp] = {}
    targets: dict[str, StoredTarget] = {}
    #: One wrong number in a plan would send a kernel outside its arrays.
    sha256: str = ""

    @classmethod
    def empty(cls) -> Index:
        return cls(BUNDLE_VERSION, version("treadle"))

    def sealed(self) -> Index:
        """With the checksum of its content, however that is spaced or ordered."""
        content = msgspec.json.encode(msgspec.structs.replace(self, sha256=""), order="deterministic")
        return msgspec.structs.replace(self, sha256=digest(content))

    @property
    def kernels(self) -> list[StoredKernel]:
        return [kernel for target in self.targets.values() for kernel in target.kernels.values()]


class Heading(Struct):
    """What every version of the index starts with."""

    version: int
    treadle: str


def digest(code: bytes) -> str:
    return hashlib.sha256(code).hexdigest()


def read_as(folder: Path, kind: type[Any]) -> Any:
    if not os.path.lexists(folder / INDEX):
        raise InputError(f"{folder} has no {INDEX}, so it is not a bundle. `treadle build --out` makes one.")
    text = read_utf8(folder / INDEX, "bundle index", MOST_MEBIBYTES)
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"{folder / INDEX} is not the index of a bundle: {error}") from None


def read_index(folder: Path) -> Index:
    """Weights are packed by the loading Treadle for the bundle's kernels, so the two must be one release."""
    found, here = read_as(folder, Heading), Index.empty()
    if (found.version, found.treadle) != (here.version, here.treadle):
        raise InputError(
            f"{folder} is a version {found.version} bundle from Treadle {found.treadle}, and this Treadle "
            f"{here.treadle} reads its own, of version {here.version}. Build it again."
        )
    index: Index = read_as(folder, Index)
    if index.sha256 != index.sealed().sha256:
        raise InputError(f"{folder / INDEX} is damaged, or its build did not finish. Build the bundle again.")
    return index
