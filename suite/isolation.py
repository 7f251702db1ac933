"""The pytest plugin that runs each case in a fork of its xdist worker, and reports one verdict for it.

PYTEST_DONT_REWRITE: the runner imports this before pytest starts.
"""

import gc
import random
import sys
import time
import warnings
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Literal

import pytest
from _pytest.runner import runtestprotocol

from treadle.suite.cases import CASE
from treadle.suite.process import call_forked

# Importing these starts no GPU driver.
_DEVICE_CASE_MODULES = ("numpy.testing", "ml_dtypes", "networkx", "llvmlite.ir", "llvmlite.binding")


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["passed", "failed", "skipped"]
    detail: str = ""


class _Recorder:
    """Gathers the reports of setup, call, subtests and teardown."""

    def __init__(self) -> None:
        self.reports: list[pytest.TestReport] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        """Keeps pytest's progress letters out of the case's output."""
        return "", "", ""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("treadle").addoption("--case-timeout", type=float, help="the time limit of a case, in seconds")


def pytest_collection_finish(session: pytest.Session) -> None:
    """Does once in the worker what every child would repeat."""
    if not hasattr(session.config, "workerinput") or not session.items:
        return
    import_module("numpy.random")
    if any(item.stash[CASE].device for item in session.items):
        for module in _DEVICE_CASE_MODULES:
            import_module(module)
    session.config._tmp_path_factory.getbasetemp()  # type: ignore[attr-defined]
    gc.freeze()  # A collection in a child would touch, and so copy, every page of the heap.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> bool:
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    start = time.monotonic()
    ending = call_forked(partial(_run_case, item), item.config.getoption("--case-timeout"))
    verdict = ending.result or Verdict("failed", ending.fault)
    report = partial(pytest.TestReport, item.nodeid, item.location, {}, user_properties=item.user_properties)
    skip = (item.location[0], item.location[1] or 0, verdict.detail)
    call = report(
        outcome=verdict.outcome,
        longrepr=skip if verdict.outcome == "skipped" else verdict.detail or None,
        when="call",
        sections=[("Captured stdout call", ending.output)],
        duration=time.monotonic() - start,
    )
    item.ihook.pytest_runtest_logreport(report=call)
    # The JUnit writer closes a case at its teardown.
    item.ihook.pytest_runtest_logreport(report=report(outcome="passed", longrepr=None, when="teardown"))
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _run_case(item: pytest.Item) -> Verdict:
    import numpy

    plugins = item.config.pluginmanager
    for plugin in plugins.get_plugins():
        if type(plugin).__name__ == "WorkerInteractor":  # Only the worker may write to xdist's channel.
            plugins.unregister(plugin)
    recorder = _Recorder()
    plugins.register(recorder)
    seed = item.config.getoption("--seed")
    random.seed(seed)
    numpy.random.seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        phases = runtestprotocol(item, nextitem=None)
    for warning in caught:
        sys.stderr.write(warnings.formatwarning(warning.message, warning.category, warning.filename, warning.lineno))
    if failures := [report for report in recorder.reports if report.failed]:
        logs = [text for title, text in phases[-1].sections if title.startswith("Captured log")]
        return Verdict("failed", "\n".join([*(report.longreprtext for report in failures), *logs]))
    for report in phases:
        if hasattr(report, "wasxfail") and report.skipped:
            return Verdict("skipped", f"expected to fail: {report.wasxfail}")
        if report.skipped:
            return Verdict("skipped", skip_reason(report))
    return Verdict("passed")


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    assert isinstance(report.longrepr, tuple | list)
    return report.longrepr[2].removeprefix("Skipped: ")
