"""Pytest's items as cases: their short names, their devices, and which of them a run selects."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches

import pytest

from treadle.errors import InputError
from treadle.suite.devices import DeviceFacts, device_facts, requested_devices
from treadle.suite.needs import Need, needs_of

KERNEL_CASES, RECORD_CASES = "treadle.suite.kernel_cases", "treadle.suite.record_cases"
DEVICE_PARAMETER = "requested_device"
DEVICES_ASSIGNED = pytest.StashKey[bool]()


@dataclass(frozen=True)
class Case:
    item: pytest.Item
    name: str
    label: str  # the name, with `@DEVICE` where the run has several devices
    device: str | None  # as requested, for a case that takes the `device` fixture
    needs: list[Need]

    @property
    def tag(self) -> str:
        needs_other = any(need.devices and "cpu" not in need.devices for need in self.needs)
        return "device" if needs_other or self.device not in (None, "cpu") else "host"

    def place(self) -> tuple[DeviceFacts | None, str | None]:
        """The device to run on, or the reason to skip. A case with needs and no fixture takes the first that fits."""
        config = self.item.config
        candidates: list[DeviceFacts | None] = [None]
        if self.device:
            candidates = [device_facts(config, self.device)]
        elif any(need.devices or need.features for need in self.needs):
            candidates = [device_facts(config, name) for name in requested_devices(config)]
        reasons = []
        for candidate in candidates:
            unmet = [reason for need in self.needs if (reason := need.unmet_on(candidate))]
            if not unmet:
                return candidate, None
            reasons += unmet
        return None, "; ".join(reasons)


CASE = pytest.StashKey[Case]()


def per_device(metafunc: pytest.Metafunc, argument: str, cases: Callable[[DeviceFacts], Mapping[str, object]]) -> None:
    """Gives each device its own values of `argument`, keyed by name. Call it from `pytest_generate_tests`."""
    parameters = [
        pytest.param(value, requested, id=f"{name}-@{requested}", marks=getattr(value, "marks", ()))
        for requested in requested_devices(metafunc.config)
        for name, value in cases(device_facts(metafunc.config, requested)).items()
    ]
    metafunc.parametrize([argument, DEVICE_PARAMETER], parameters)
    metafunc.definition.stash[DEVICES_ASSIGNED] = True


def as_cases(items: list[pytest.Item], several_devices: bool) -> list[Case]:
    """A short name that two functions share gives way to pytest's full one."""
    names = [_names(item) for item in items]
    owners = defaultdict(set)
    for short, full in names:
        owners[short].add(full)
    cases = []
    for item, (short, full) in zip(items, names):
        name, device = short if len(owners[short]) == 1 else full, _device(item)
        label = f"{name}@{device}" if device and several_devices else name
        cases.append(Case(item, name, label, device, needs_of(item)))
    return cases


def _device(item: pytest.Item) -> str | None:
    return item.callspec.params.get(DEVICE_PARAMETER) if hasattr(item, "callspec") else None


def _names(item: pytest.Item) -> tuple[str, str]:
    full = item.nodeid
    if device := _device(item):
        full = full.removesuffix(f"[@{device}]").replace(f"-@{device}]", "]")
    short = full.partition("::")[2] or full
    if item.path.stem == KERNEL_CASES.rpartition(".")[2]:
        short = short.partition("[")[2].removesuffix("]") or short
    return short, full


def select(cases: list[Case], names: list[str], pattern: str | None) -> list[Case]:
    """Never empty: a selection of nothing is an error that says why."""
    if not cases:
        raise InputError("nothing ran: no cases were found. A case is a test_* function in a test_*.py file.")
    known = {name for case in cases for name in _aliases(case)}
    for name in names:
        if name not in known:
            nearest = get_close_matches(name, [case.label for case in cases], n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "--list shows the names."
            raise InputError(f"nothing ran: no case is named {name!r}. {hint}")
    named = [case for case in cases if not names or not _aliases(case).isdisjoint(names)]
    matching = [case for case in named if re.search(pattern or "", case.label)]
    if not matching:
        raise InputError(f"nothing ran: --filter '{pattern}' matches none of {len(named)} cases. --list shows them.")
    return matching


def _aliases(case: Case) -> set[str]:
    return {case.name, case.item.nodeid, f"{case.name}@{case.device}" if case.device else case.name}
