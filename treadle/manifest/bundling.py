"""Writing a bundle. Files are named by their content and the index is replaced last, so the folder is always whole."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from treadle.errors import InputError, TreadleError
from treadle.files import write_whole
from treadle.manifest.building import Built
from treadle.manifest.index import (
    INDEX,
    MOST_MEBIBYTES,
    Heading,
    Index,
    StoredKernel,
    StoredOp,
    StoredTarget,
    digest,
    read_as,
)
from treadle.manifest.listing import is_ptx, listing_of
from treadle.manifest.stored_plans import store_plan
from treadle.runtime import pool
from treadle.targets import Module, compile_all


def check_destination(folder: Path, inputs: Sequence[Path]) -> None:
    if folder.resolve() in inputs:
        raise InputError(f"--out {folder} is one of the inputs. Name a new folder.")
    if (folder.exists() or folder.is_symlink()) and not folder.is_dir():
        raise InputError(f"--out {folder} is not a folder. Name a new one.")
    if folder.exists() and any(folder.iterdir()):
        try:
            read_as(folder, Heading)
        except InputError:
            raise InputError(f"--out {folder} holds files, and is not a bundle. Name a new or empty folder.") from None


class Bundling:
    """Describes the bundle at once, so that what cannot be stored is refused before anything is compiled."""

    def __init__(self, builds: Sequence[Built], folder: Path) -> None:
        self.folder, self.index, self.old = folder, Index.empty(), Index.empty()
        with contextlib.suppress(InputError):
            self.old = read_as(folder, Index)
        self._digests = {kernel.code: kernel.sha256 for kernel in self.old.kernels}
        #: What each file that must be written is compiled from.
        self.missing: dict[str, Module] = {}
        for built in builds:
            self.index.targets[built.target.name] = self._describe(built)

    def _describe(self, built: Built) -> StoredTarget:
        target, modules = built.target, built.modules
        # Kernels with the same code share its files, but may give its parameters different names.
        keys = {schedule: digest(repr((m.key, m.parameters)).encode()) for schedule, m in modules.items()}
        for form, entry in built.forms.items():
            op = self.index.ops.setdefault(entry.name, StoredOp(entry.positional, entry.defaults, []))
            op.built += [form] * (form not in op.built)
        return StoredTarget(
            target.kind,
            target.llvm,
            {keys[schedule]: self._kernel(target.name, module) for schedule, module in modules.items()},
            [keys[schedule] for schedule in pool.SCHEDULES if not target.is_gpu],
            [store_plan(plan, call, keys.__getitem__) for plan, call in built.plans.items()],
        )

    def _kernel(self, target: str, module: Module) -> StoredKernel:
        stem = f"{target}-{module.name}-{module.key[:16]}"
        code, assembly = f"{stem}.{'ptx' if is_ptx(module) else 'o'}", f"{stem}.s"
        known = self._digests.get(code, "")
        if not ((self.folder / code).is_file() and digest((self.folder / code).read_bytes()) == known):
            self.missing[code] = module
        if not (self.folder / assembly).is_file():
            self.missing[assembly] = listing_of(module)
        return StoredKernel(module.name, module.parameters, module.threads, module.shared_bytes, code, assembly, known)

    def write(self, finished: Callable[[Module], None] = lambda module: None) -> None:
        compiled = compile_all(self.missing.values(), finished)
        files = {name: compiled[module.key] for name, module in self.missing.items()}
        for kernel in self.index.kernels:
            kernel.sha256 = digest(files[kernel.code]) if kernel.code in files else kernel.sha256
        if len(index := msgspec.json.encode(self.index.sealed())) > MOST_MEBIBYTES << 20:
            raise InputError(f"{INDEX} would be over its limit of {MOST_MEBIBYTES} MiB. Build fewer ops or targets.")
        try:
            self._publish(files, index)
        except OSError as error:
            raise TreadleError(f"cannot write to {self.folder}: {error.strerror}") from None

    def _publish(self, files: dict[str, bytes], index: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        added = [name for name in (*files, INDEX) if not (self.folder / name).exists()]
        try:
            if INDEX in added:  # It marks the folder as a bundle, even if this process is killed.
                write_whole(self.folder / INDEX, msgspec.json.encode(Index.empty()))
            for name, content in files.items():
                write_whole(self.folder / name, content)
            write_whole(self.folder / INDEX, index)
        except OSError:
            for name in added:
                (self.folder / name).unlink(missing_ok=True)
            raise
        before, after = ({name for k in x.kernels for name in (k.code, k.assembly)} for x in (self.old, self.index))
        for name in before - after:
            (self.folder / name).unlink(missing_ok=True)
