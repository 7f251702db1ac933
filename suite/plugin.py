"""The pytest plugin that cases see: options, the `needs` marker, and the `device` and `seed` fixtures.

It also works alone, in one process and so under a debugger: `pytest -p treadle.suite.plugin`.

PYTEST_DONT_REWRITE: the runner imports this before pytest starts.
"""

from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from treadle.errors import DeviceError, InputError, TreadleError
from treadle.suite.cases import CASE, DEVICE_PARAMETER, DEVICES_ASSIGNED, as_cases, select
from treadle.suite.devices import WORKER_RANK, device_facts, requested_devices

REFUSAL = pytest.StashKey[TreadleError]()
_WORKERS_ON = pytest.StashKey[Counter[str | None]]()
_COLLECTED_BADLY = pytest.StashKey[bool]()
_ERRORS = (InputError, DeviceError, TreadleError)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("treadle")
    group.addoption("--device", action="append", default=[], help="a device to run on; may be repeated")
    group.addoption("--manifest", type=Path, help="the manifest that kernel cases come from")
    group.addoption("--model", help="the model that kernel cases come from, instead")
    group.addoption("--quantize", help="the format that the model's weights are converted to")
    group.addoption("--full", action="store_true", help="every kernel case, not a pairwise covering set")
    group.addoption("--seed", type=int, default=0, help="the value of the seed fixture")
    group.addoption("--case", action="append", default=[], help="run the case of this name; may be repeated")
    group.addoption("--case-filter", help="run the cases whose names match this regular expression")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "needs(device, feature, memory): skip the case where its device lacks these")


@pytest.fixture
def requested_device() -> None:
    """The parameter behind `device`. It is apart so that a project's own `device` fixture is left alone."""


@pytest.fixture
def device(requested_device: str, pytestconfig: pytest.Config) -> str:
    """The name to pass as `device=`, such as "cpu" or "cuda:1". The case runs once for each --device."""
    return device_facts(pytestconfig, requested_device).name


@pytest.fixture
def seed(pytestconfig: pytest.Config) -> int:
    return pytestconfig.getoption("--seed")


@pytest.hookimpl(trylast=True)  # The device comes last in the parameter id, where names expect it.
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if DEVICE_PARAMETER in metafunc.fixturenames and DEVICES_ASSIGNED not in metafunc.definition.stash:
        metafunc.parametrize(DEVICE_PARAMETER, requested_devices(metafunc.config), ids=lambda name: f"@{name}")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    try:
        for requested in config.getoption("--device"):
            device_facts(config, requested)
        cases = as_cases(items, several_devices=len(requested_devices(config)) > 1)
        try:
            cases = select(cases, config.getoption("--case"), config.getoption("--case-filter"))
        except InputError:
            if _COLLECTED_BADLY not in config.stash:
                raise
            cases = []  # The file that did not load explains the empty run better.
        for case in cases:
            case.item.stash[CASE] = case
            facts, reason = case.place()
            if reason:
                case.item.add_marker(pytest.mark.skip(reason=reason))
            case.item.user_properties += [("case", case.name), ("label", case.label)]
            if facts:
                case.item.user_properties.append(("device", facts.name))
        items[:] = [case.item for case in cases]
    except TreadleError as error:
        _refuse(config, error)
    if REFUSAL in config.stash:
        items.clear()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Any:
    report = yield
    if not report.passed:
        collector.config.stash[_COLLECTED_BADLY] = True
    return report


def pytest_exception_interact(node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any]) -> None:
    """A bad manifest or a missing device that collection meets is the run's error, not a case's."""
    if isinstance(node, pytest.Collector) and call.excinfo and isinstance(call.excinfo.value, TreadleError):
        _refuse(node.config, call.excinfo.value)


def _refuse(config: pytest.Config, error: TreadleError) -> None:
    error = config.stash.setdefault(REFUSAL, error)
    if hasattr(config, "workeroutput"):  # Only plain values cross xdist's channel.
        kind = next(index for index, kind in enumerate(_ERRORS) if isinstance(error, kind))
        config.workeroutput["treadle_refusal"] = (kind, str(error))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if refusal := getattr(node, "workeroutput", {}).get("treadle_refusal"):
        kind, message = refusal
        _refuse(node.config, _ERRORS[kind](message))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    workers_on = node.config.stash.setdefault(_WORKERS_ON, Counter())
    spec = node.gateway.spec
    machine = spec.ssh or spec.socket or spec.via
    node.workerinput[WORKER_RANK] = workers_on[machine]
    workers_on[machine] += 1


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if REFUSAL in config.stash:
        terminalreporter.write_line(str(config.stash[REFUSAL]), red=True)
