import os
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest
from waiting import wait_for

STRAYS = """
def leave_strays(name):
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    pids = [subprocess.Popen(sleeper, start_new_session=detached).pid for detached in (False, True)]
    pathlib.Path(name).write_text(" ".join(map(str, [os.getppid(), os.getpid(), *pids])))
    os.rename(name, name + ".pids")
"""


def recorded_pids(project):
    return [int(pid) for file in project.folder.glob("*.pids") for pid in file.read_text().split()]


def survivors(project):
    return [pid for pid in recorded_pids(project) if Path(f"/proc/{pid}").exists()]


def test_each_way_to_die_fails_one_case(project):
    project.write(
        STRAYS
        + """
def test_pass(): leave_strays("pass"); print("quiet words")
def test_segfault(): leave_strays("segfault"); print("last words", end=""); ctypes.string_at(0)
def test_exit(): leave_strays("exit"); os._exit(0)
def test_hang():
    leave_strays("hang")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1e6)
def test_flood(): print("x" * 10_000_000)
def test_skip(): pytest.skip("not today")
"""
    )
    result = project.run(".", "--jobs", "2", "--timeout", "3", "--junit", "out/results.xml")
    assert result.stdout.splitlines()[-1] == "2 passed, 3 failed, 1 skipped"
    assert result.returncode == 1
    for text in ("SIGSEGV", "last words", "exited early with status 0", "timed out after 3 s", "in test_hang"):
        assert text in result.stdout
    assert "1 skipped: not today" in result.stdout
    assert "quiet words" not in result.stdout
    assert len(recorded_pids(project)) == 16
    assert not survivors(project)
    suite = ElementTree.parse(project.folder / "out/results.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["6", "3", "0", "1"]
    assert "last words" in suite.find("testcase[@name='test_segfault']/system-out").text


def test_a_case_leaves_nothing_to_the_next(project):
    project.write(
        STRAYS
        + """
state = []
def test_first():
    state.append(1)
    leave_strays("first")
    signal.signal(signal.SIGABRT, signal.SIG_IGN)
    time.sleep(1e6)
def test_second():
    assert not state
    assert "numpy.random" in sys.modules
    for pid in pathlib.Path("first.pids").read_text().split()[1:]:
        assert not os.path.exists(f"/proc/{pid}")
"""
    )
    result = project.run(".", "--jobs", "1", "--timeout", "2")
    assert "PASS test_second" in result.stdout


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGINT), (os.killpg, signal.SIGTERM)]
)
def test_interrupt_stops_cases_that_run_side_by_side(project, send, number):
    project.write(
        STRAYS
        + """
@pytest.mark.parametrize("name", "abcd")
def test_hang(name):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    leave_strays(name)
    time.sleep(1e6)
"""
    )
    process = project.start(".", "--jobs", "2")
    wait_for(lambda: process.poll() is not None or len(recorded_pids(project)) >= 8)
    assert process.poll() is None
    send(process.pid, number)
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 130
    assert stdout.splitlines()[-2:] == ["4 of 4 cases did not finish", "0 passed, 0 failed, 0 skipped"]
    assert "Traceback" not in stderr
    assert not survivors(project)


def test_every_phase_counts_towards_one_verdict(project):
    project.write("""
        import unittest
        @pytest.fixture
        def bad_teardown():
            yield
            raise OSError("in teardown")
        def test_teardown(bad_teardown): pass
        def test_setup(no_such_fixture): pass
        def test_system_exit(): sys.exit(0)
        def test_pytest_exit(): pytest.exit("enough", 0)
        @pytest.mark.xfail(reason="known")
        def test_expected(): assert False
        def test_fixtures(capsys, tmp_path):
            print("heard")
            assert capsys.readouterr().out == "heard\\n" and tmp_path.is_dir()
        class TestOld(unittest.TestCase):
            def test_subtests(self):
                for number in (1, 2):
                    with self.subTest(number):
                        assert number == 2
    """)
    project.write("import no_such_module", "test_broken.py")
    project.write("pytest.importorskip('no_such_module')", "test_optional.py")
    result = project.run(".", "--jobs", "2")
    assert result.stdout.splitlines()[-1] == "1 passed, 6 failed, 2 skipped"
    assert "in teardown" in result.stdout
    assert "FAIL test_broken.py" in result.stdout


def test_an_exit_during_import_is_not_success(project):
    project.write("os._exit(0)")
    result = project.run(".", "--jobs", "1")
    assert result.returncode == 1
    assert "a worker died" in result.stderr
