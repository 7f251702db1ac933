"""Devices by name. A driver is imported only when its device is asked for."""

from __future__ import annotations

import os
import re
import threading
from importlib import import_module
from types import ModuleType

from treadle.errors import DeviceError, unknown
from treadle.runtime.device import Device

#: Each kind of GPU: its module, its class there, and DLPack's number for it.
GPU_KINDS = {"cuda": ("treadle.runtime.cuda", "Cuda", 2), "hip": ("treadle.runtime.hip", "Hip", 10)}

_open: dict[str, Device] = {}
_opening = threading.RLock()


def _driver(kind: str) -> ModuleType:
    try:
        return import_module(GPU_KINDS[kind][0])
    except ModuleNotFoundError as error:
        raise DeviceError(f"{kind} needs the Python module {error.name}, which is not installed") from None


def device_names(kind: str) -> list[str]:
    """The GPUs of a kind. If there are none, the error says why."""
    return [f"{kind}:{index}" for index in range(_driver(kind).device_count())]


def open_device(name: str | Device) -> Device:
    """The device called `cpu`, `cpu:TARGET`, `cuda[:N]`, `hip[:N]` or `sim:TARGET`. Each is opened once."""
    if isinstance(name, Device):
        return name
    name = str(name)
    if name not in _open:
        with _opening:
            if name not in _open:
                _open[name] = _create(name)
    return _open[name]


def _create(name: str) -> Device:
    kind, _, detail = name.partition(":")
    if kind == "cpu":
        device: Device = (
            open_device("cpu")
            if detail in ("host", "0")
            else import_module("treadle.runtime.cpu").Cpu(detail or "host")
        )
    elif kind == "sim" and detail:
        device = import_module("treadle.runtime.simulator").Simulator(detail)
    elif name in GPU_KINDS:
        device = open_device(name + ":0")
    elif kind in GPU_KINDS and re.fullmatch(r"[0-9]+", detail):
        if name not in (present := device_names(kind)):
            raise DeviceError(f"there is no {name}: this machine has {', '.join(present)}")
        device = getattr(_driver(kind), GPU_KINDS[kind][1])(int(detail))
    else:
        raise unknown("device", name, ["cpu", "cpu:TARGET", "cuda", "cuda:N", "hip", "hip:N", "sim:TARGET"])
    return device


def best_device() -> Device:
    """The first GPU that works, or else the CPU."""
    # AMD's bindings are slow to import, and without one of these files they could find nothing.
    may_have_amd = os.path.exists("/dev/kfd") or os.path.exists("/dev/dxg")
    for kind in GPU_KINDS if may_have_amd else ["cuda"]:
        try:
            return open_device(kind)
        except DeviceError:
            continue
    return open_device("cpu")


def synchronize() -> None:
    """Waits for every open device, and raises any error that its kernels met."""
    for device in set(_open.values()):
        device.synchronize()
