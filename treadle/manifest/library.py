"""The ops of a manifest or of a bundle, as attributes."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import llvmlite.binding as llvm

from treadle.errors import DeviceError, InputError, unknown
from treadle.graph import Compiled, Plan
from treadle.graph.nodes import Aliasing
from treadle.graph.signature import Layout, Signature
from treadle.manifest.calls import canonical
from treadle.manifest.index import INDEX, StoredTarget, digest, read_index
from treadle.manifest.reading import read_manifest
from treadle.manifest.stored_plans import restore_plan, signature_text
from treadle.runtime import Device, Schedule, device_names, open_device, pool
from treadle.runtime.registry import GPU_KINDS
from treadle.targets import Module
from treadle.targets.catalogue import host_features


class Library(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(str(unknown("op", name, vars(self))))


def load_library(path: str | Path) -> Library:
    """The ops of a manifest, or those of a folder that `treadle build --out` wrote, which compile nothing."""
    path = Path(path)
    if path.is_dir() or path.name == INDEX:
        bundle = _Bundle(path if path.is_dir() else path.parent)
        return Library(**{name: _BundledOp(bundle, name) for name in bundle.index.ops})
    return Library(**{name: entry.op for name, entry in read_manifest(path).entries.items()})


def _runs_on(stored: StoredTarget, device: Device) -> bool:
    if not device.is_host:
        return stored.machine == device.target.llvm
    wanted = {feature.lstrip("+") for feature in stored.machine[2].split(",") if feature}
    own = host_features() | device.target.features | {f.lstrip("+") for f in device.target.llvm[2].split(",")}
    return stored.machine[0] == llvm.get_process_triple() and wanted <= own


class _Bundle:
    """All of it is read at once, so a rebuild does not disturb a process that has loaded it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.index = folder, read_index(folder)
        if not any(_runs_on(stored, device) for device in self._devices() for stored in self.index.targets.values()):
            self._refuse("this machine")
        self._code = {kernel.code: self._read(kernel.code, kernel.sha256) for kernel in self.index.kernels}

    def _devices(self) -> list[Device]:
        devices = [open_device("cpu")]
        for kind in GPU_KINDS if any(target.kind != "cpu" for target in self.index.targets.values()) else ():
            try:
                devices += map(open_device, device_names(kind))
            except DeviceError:
                continue
        return devices

    def _read(self, name: str, sha256: str) -> bytes:
        path = self.folder / name
        if not path.is_file() or digest(code := path.read_bytes()) != sha256:
            raise InputError(f"{path} is missing or damaged. Build the bundle again.")
        return code

    def _refuse(self, where: str) -> NoReturn:
        built = " and ".join(self.index.targets) or "no target"
        raise InputError(f"{self.folder} was built for {built}, which {where} cannot run. Build it with --target.")

    def target_for(self, device: Device) -> StoredTarget:
        """Of several that a CPU can run, the one that uses the most features."""
        if not device.runs_binaries:
            raise InputError(f"{device} cannot run a bundle's machine code. To simulate the ops, load their manifest.")
        fitting = [stored for stored in self.index.targets.values() if _runs_on(stored, device)]
        if not fitting:
            self._refuse(f"{device} ({device.target.name})")
        return max(fitting, key=lambda stored: len(stored.machine[2]))

    def load(self, device: Device, stored: StoredTarget, keys: dict[Schedule, str]) -> None:
        built = {}
        for schedule, key in [*keys.items(), *zip(pool.SCHEDULES, stored.pool)]:
            kernel = stored.kernels[key]
            module = Module(kernel.name, kernel.parameters, kernel.threads, kernel.shared_bytes, stored.machine, key)
            built[schedule] = module, self._code[kernel.code]
        device.adopt(built)


class _BundledOp(Compiled):
    def __init__(self, bundle: _Bundle, name: str) -> None:
        super().__init__(self._untraceable, self._untraceable)
        self.__name__, self._bundle, self._stored = name, bundle, bundle.index.ops[name]
        self._restored: dict[tuple[Device, str], list[tuple[Plan, dict[Schedule, str]]]] = {}

    def _untraceable(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError("an op from a bundle cannot be traced or fused. Load its manifest instead.")

    def _call(self, arguments: tuple[Any, ...], options: dict[str, Any], device: Any, now: bool) -> Any:
        names = self._stored.parameters
        if len(arguments) > len(names) or options.keys() & names[: len(arguments)]:
            raise InputError(f"{self.__name__} takes {', '.join(names)}, each at most once")
        return super()._call((), canonical(dict(zip(names, arguments)) | options, self._stored.defaults), device, now)

    def _plan_on(self, device: Device, signature: Signature, aliasing: Aliasing) -> Plan:
        stored, text = self._bundle.target_for(device), signature_text(signature)
        if (device, text) not in self._restored:
            own = (plan for plan in stored.plans if (plan.op, plan.signature) == (self.__name__, text))
            self._restored[device, text] = list(map(restore_plan, own))
        if aliasing != ():
            raise InputError("a bundle's op cannot write to an array that overlaps another argument. Pass a copy.")
        for plan, keys in self._restored[device, text]:
            if plan.serves(*signature.numbers):
                self._bundle.load(device, stored, keys)
                return plan
        given = (f"{x.dtype}{list(x.shape)}" if isinstance(x, Layout) else repr(x) for x in signature.items)
        raise InputError(
            f"the bundle was not built for {', '.join(map('{}={}'.format, signature.keywords, given))}.\n"
            f"It takes contiguous arrays, as in: {', '.join(self._stored.built)}. "
            "For any other call, add its sizes, or its arguments and variant, to the manifest and build again."
        )
