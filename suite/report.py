"""What `treadle suite` prints, in place of pytest's own report."""

from collections import Counter
from typing import Any, TextIO

import pytest

from treadle.errors import TreadleError
from treadle.suite.cases import CASE
from treadle.suite.isolation import skip_reason
from treadle.suite.plugin import REFUSAL
from treadle.suite.settings import Output, Settings


class Reporter:
    """A pytest plugin for the controlling process."""

    def __init__(self, settings: Settings, stream: TextIO) -> None:
        self.settings = settings
        self.stream = stream
        self.counts: Counter[str] = Counter()
        self.skip_reasons: Counter[str] = Counter()
        self.error: TreadleError | None = None
        self.expected = 0
        self.finished = 0
        self.bad_files: dict[str, pytest.CollectReport] = {}  # Every worker reports the same ones.

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self.settings.list_only:
            for item in session.items:
                self._print(f"{item.stash[CASE].tag:6}  {item.stash[CASE].label}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.expected = len(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.bad_files[report.nodeid] = report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            return
        self.finished += 1
        properties = {key: str(value) for key, value in report.user_properties}
        label = properties.get("label", report.nodeid)
        self._record(label, report, f" ({report.duration:.2f} s)")
        shown = self.settings.output is Output.ALL or (report.failed and self.settings.output is Output.FAILED)
        if shown and report.capstdout:
            self._print(f"--- output of {label} ---\n{report.capstdout.rstrip()}")
        if report.failed:
            command = self.settings.repeat_command(properties.get("case", label), properties.get("device"))
            self._print(f"seed {self.settings.seed}; repeat with: {command}\n")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: Any) -> None:
        if error:
            self.error = TreadleError(
                f"a worker died outside any case ({error}). Look for a lost connection or a crash in an import."
            )

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        self.error = config.stash.get(REFUSAL, self.error)

    def close(self) -> None:
        for name, report in self.bad_files.items():
            self._record(name, report)
        if self.settings.list_only:
            return
        for reason, count in self.skip_reasons.most_common():
            self._print(f"{count} skipped: {reason}")
        if self.finished < self.expected:
            self._print(f"{self.expected - self.finished} of {self.expected} cases did not finish")
        self._print(", ".join(f"{self.counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")))

    def _record(self, label: str, report: pytest.TestReport | pytest.CollectReport, duration: str = "") -> None:
        self.counts[report.outcome] += 1
        if report.skipped:
            self.skip_reasons[skip_reason(report)] += 1
            self._print(f"SKIP {label}: {skip_reason(report)}")
        elif report.failed:
            self._print(f"FAIL {label}{duration}\n{report.longrepr}")
        else:
            self._print(f"PASS {label}{duration}")

    def _print(self, text: str) -> None:
        print(text, file=self.stream, flush=True)
