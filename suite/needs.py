"""The `needs` marker: what a case asks of its device."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import pytest

from treadle.errors import InputError, unknown
from treadle.suite.devices import GPU_KINDS, DeviceFacts

_KINDS = ("cpu", *GPU_KINDS, "sim")
_KEYWORDS = ("device", "feature", "memory")


@dataclass(frozen=True)
class Need:
    devices: tuple[str, ...]  # any one of them
    features: tuple[str, ...]  # all of them
    memory_bytes: int

    def unmet_on(self, device: DeviceFacts | None) -> str | None:
        """The reason to skip, if there is one. None stands for the host, of which only memory is asked."""
        if device is None:
            return self._lacks_memory("the host", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        if self.devices and not {device.name, device.name.partition(":")[0]}.intersection(self.devices):
            return f"needs --device {' or '.join(self.devices)}, not {device.name}"
        if missing := [feature for feature in self.features if feature not in device.features]:
            return f"needs {' and '.join(missing)}, which {device.name} ({device.target}) lacks"
        return self._lacks_memory(device.name, device.memory_bytes)

    def _lacks_memory(self, owner: str, available: int) -> str | None:
        if self.memory_bytes <= available:
            return None
        return f"needs {self.memory_bytes / 2**30:.4g} GiB of memory; {owner} has {available / 2**30:.4g} GiB"


def needs_of(item: pytest.Item) -> list[Need]:
    return [_parse(item, mark) for mark in item.iter_markers("needs")]


def _parse(item: pytest.Item, mark: pytest.Mark) -> Need:
    memory = mark.kwargs.get("memory", 0)
    if mark.args or mark.kwargs.keys() - _KEYWORDS or not isinstance(memory, int | float):
        raise InputError(f"{item.name}: write the marker as needs(device=NAME, feature=NAME, memory=BYTES)")
    devices = _names(mark.kwargs.get("device", ()))
    for device in devices:
        if device.partition(":")[0] not in _KINDS:
            raise unknown(f"device in the needs of {item.name}:", device, _KINDS)
    features = _names(mark.kwargs.get("feature", ()))
    for feature in features:
        from treadle.targets.catalogue import feature_names

        if feature not in feature_names():
            raise unknown(f"feature in the needs of {item.name}:", feature, feature_names())
    return Need(devices, features, int(memory))


def _names(value: str | Iterable[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(sorted(value))
