"""One run of the suite: pytest in this process, and xdist workers that fork a process for each case."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from execnet import XSpec
from execnet.gateway_bootstrap import HostNotFound

from treadle.errors import InputError, TreadleError
from treadle.suite.cases import KERNEL_CASES, RECORD_CASES
from treadle.suite.report import Reporter
from treadle.suite.settings import Settings
from treadle.suite.strays import no_strays

INTERRUPTED = 128 + signal.SIGINT
_MOST_DEFAULT_JOBS = 16  # Each job holds a GPU context of several hundred MB.


class _Stopper:
    """Ends the workers at once when the run breaks off: xdist would wait for their cases."""

    def __init__(self, kill_all: Callable[[], None]) -> None:
        self.kill_all = kill_all
        self.interrupted = False
        self.crash: BaseException | None = None

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted = excinfo.type is KeyboardInterrupt  # --maxfail arrives as a subclass.
        self.kill_all()

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.crash = self.crash or excinfo.value
        self.kill_all()


def run(settings: Settings) -> int:
    """Prints the report and returns the exit status. Raises TreadleError if the run could not test anything."""
    reporter = Reporter(settings, sys.stdout)
    complaints = io.StringIO()
    with TemporaryDirectory() as scratch, _stop_signals(), no_strays() as kill_all:
        stopper = _Stopper(kill_all)
        arguments = _case_arguments(settings) + _worker_arguments(settings, scratch) + _junit_arguments(settings)
        with redirect_stdout(io.StringIO()), redirect_stderr(complaints):
            status = pytest.main(arguments, plugins=[reporter, stopper])
    if stopper.interrupted:
        reporter.close()
        return INTERRUPTED
    if status == pytest.ExitCode.USAGE_ERROR:
        raise InputError(complaints.getvalue().strip().removeprefix("ERROR: "))
    if reporter.error:
        if reporter.finished:
            reporter.close()
        raise reporter.error
    if stopper.crash:
        if settings.transports and isinstance(stopper.crash, HostNotFound | OSError | EOFError | ValueError):
            raise TreadleError(f"cannot start the workers of --tx: {stopper.crash}")
        raise stopper.crash
    reporter.close()
    if not settings.list_only and not reporter.counts["passed"] + reporter.counts["failed"]:
        reasons = "; ".join(reason for reason, _ in reporter.skip_reasons.most_common(3))
        raise TreadleError(f"nothing ran: every case was skipped ({reasons})" if reasons else "nothing ran")
    return int(bool(reporter.counts["failed"]) or reporter.finished < reporter.expected)


@contextmanager
def _stop_signals() -> Iterator[None]:
    """A job runner's SIGTERM and a closed terminal's SIGHUP clean up as Ctrl-C does."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    earlier = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _case_arguments(settings: Settings) -> list[str]:
    """Values are joined to their options, because pytest and xdist take any lone existing path for a test."""
    arguments = ["-p", "treadle.suite.plugin", "-p", "treadle.suite.isolation", "--capture=no", "--tb=short"]
    arguments += [f"--seed={settings.seed}", f"--case-timeout={settings.timeout}"]
    arguments += [f"--device={device}" for device in settings.devices]
    arguments += [f"--case={case}" for case in settings.cases]
    arguments += [f"--case-filter={settings.pattern}"] if settings.pattern else []
    arguments += [f"--manifest={settings.manifest.absolute()}"] if settings.manifest else []
    arguments += settings.model_options
    arguments += ["--full"] if settings.full else []
    arguments += ["-p", "no:cacheprovider"]
    if settings.paths:
        return arguments + [str(path.resolve()) for path in settings.paths]
    # The pytest settings of whatever project the user stands in have no say over the kernel cases.
    arguments += [f"--config-file={os.devnull}", "--rootdir=.", "--noconftest"]
    # pytest explains a failed assert only in files that match python_files.
    return [*arguments, "-opython_files=*_cases.py", "--pyargs", KERNEL_CASES, *[RECORD_CASES] * (not settings.model)]


def _worker_arguments(settings: Settings, scratch: str) -> list[str]:
    if settings.list_only:
        return ["--collect-only"]
    arguments = ["--dist=worksteal", "--max-worker-restart=0"]
    if not settings.transports:
        return [*arguments, f"--numprocesses={settings.jobs or _default_jobs(settings)}"]
    for transport in settings.transports:
        spec = XSpec(transport.rpartition("*")[2])
        # xdist needs the same test ids everywhere, so local workers use a copy of the files as remote ones do.
        local = spec.popen and not spec.chdir
        arguments.append(f"--tx={transport}//chdir={scratch}" if local else f"--tx={transport}")
    folders = [path if path.is_dir() else path.parent for path in map(Path.resolve, settings.paths)]
    return arguments + [f"--rsyncdir={folder}" for folder in folders]


def _default_jobs(settings: Settings) -> int:
    from treadle.targets import usable_cores

    cores = usable_cores()
    named = len(settings.cases) * max(1, len(settings.devices))
    return min(cores, named or cores, _MOST_DEFAULT_JOBS)


def _junit_arguments(settings: Settings) -> list[str]:
    if settings.junit is None or settings.list_only:
        return []
    try:
        settings.junit.parent.mkdir(parents=True, exist_ok=True)
        settings.junit.open("a").close()  # Learn of a bad path before the run, not after it.
    except OSError as error:
        raise InputError(f"cannot write --junit {settings.junit}: {error.strerror}") from None
    return [f"--junit-xml={settings.junit}", "-ojunit_logging=system-out", "-ojunit_log_passing_tests=false"]
