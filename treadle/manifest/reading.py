"""Reading a manifest file, and those that it extends."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import tomli

from treadle.errors import InputError, unknown
from treadle.files import read_utf8
from treadle.manifest.entry import Entry
from treadle.manifest.schema import VERSION, ManifestTable, OpTable, convert
from treadle.manifest.sources import file_of, load_module

SHIPPED = Path(__file__).parent.parent / "manifest.toml"
_MOST_MEBIBYTES = 1


@dataclass
class Manifest:
    entries: dict[str, Entry] = field(default_factory=dict)
    #: The manifests and source files that it was read from.
    files: list[Path] = field(default_factory=list)

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise InputError(f"{unknown('op', name, self.entries)}{self._hint}")
        return self.entries[name]

    def matching(self, pattern: str | None) -> list[Entry]:
        """Never empty: a selection of nothing is an error."""
        try:
            entries = [entry for name, entry in self.entries.items() if re.search(pattern or "", name)]
        except re.error as error:
            raise InputError(f"--filter '{pattern}' is not a regular expression: {error}") from None
        if not entries:
            raise InputError(f"--filter '{pattern}' matches none of the ops: {', '.join(self.entries)}{self._hint}")
        return entries

    @property
    def _hint(self) -> str:
        return "\nThose are the shipped ops. For your own, name your manifest." * (self.files == [SHIPPED.resolve()])


def read_manifest(path: str | Path | None = None) -> Manifest:
    """The shipped manifest by default. Reading one runs the Python files that it names."""
    manifest = _read(SHIPPED if path is None else Path(path), ())
    if not manifest.entries:
        raise InputError(f'{path} lists no ops. Add a table [ops.NAME], or extends = "treadle".')
    return manifest


def _read(path: Path, extending: tuple[Path, ...]) -> Manifest:
    table = _parse(path)
    if path.resolve() in extending:
        raise InputError(f"{path} extends itself")
    manifest = Manifest()
    if table.extends:
        base = SHIPPED if table.extends == "treadle" else path.parent / table.extends
        if not os.path.exists(base):
            raise InputError(f'{path} extends {base}, which does not exist. The shipped manifest is "treadle".')
        manifest = _read(base, (*extending, path.resolve()))
    for source in table.imports:
        load_module(source, path.parent)
    sources = list(table.imports)
    for name, written in table.ops.items():
        where = f"{path}: ops.{name}"
        if not name.isidentifier():
            raise InputError(f"{where}: an op's name must be a Python name")
        try:
            inherited = _inheritance(manifest, written.get("like"))
        except InputError as error:
            raise InputError(f"{where}.like: {error}") from None
        op = convert(inherited | written, OpTable, where)
        try:
            manifest.entries[name] = Entry(name, op, path.parent)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        sources.append(op.source)
    manifest.files += [path.resolve(), *filter(None, (file_of(source, path.parent) for source in sources))]
    return manifest


def _inheritance(manifest: Manifest, like: object) -> dict[str, object]:
    if like is None:
        return {}
    table = manifest.entry(str(like)).table
    return {key: getattr(table, key) for key in table.__struct_fields__ if key not in ("source", "reference")}


def _parse(path: Path) -> ManifestTable:
    text = read_utf8(path, "manifest", _MOST_MEBIBYTES)
    try:
        written = tomli.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    if written.get("version", VERSION) != VERSION:
        raise InputError(f"{path} has version {written['version']!r}, and this Treadle reads version {VERSION}")
    return convert(written, ManifestTable, str(path))
