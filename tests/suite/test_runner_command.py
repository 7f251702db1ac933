import re
import shlex

import pytest

CASES = """
    import random
    def test_good(): print("good words")
    @pytest.mark.parametrize("text", ["a b", "it's"])
    def test_bad(text, seed):
        os.write(2, b"bad words \\xff")
        pytest.fail(f"drew {random.random()} from {seed}", pytrace=False)
    def test_skipped(): pytest.skip("no reason to")
"""


def test_the_printed_command_repeats_the_failure(project):
    project.write(CASES)
    first = project.run("test_cases.py", "--filter", "bad.it", "--seed", "7", "--jobs", "1")
    words = shlex.split(re.search("seed 7; repeat with: (.*)", first.stdout)[1])
    assert words[:2] == ["treadle", "suite"]
    second = project.run(*words[2:])
    assert second.stdout.splitlines()[-1] == "0 passed, 1 failed, 0 skipped"
    assert re.search("drew .* from 7", first.stdout)[0] in second.stdout


@pytest.mark.parametrize(("mode", "good", "bad"), [("all", True, True), ("none", False, False)])
def test_output_modes(project, mode, good, bad):
    project.write(CASES)
    stdout = project.run(".", "--output", mode, "--jobs", "1").stdout
    assert ("good words" in stdout, "bad words" in stdout) == (good, bad)


def test_long_output_keeps_both_ends(project):
    project.write("def test_flood(): print('first' + 'x' * 10_000_000 + 'last', end='')")
    result = project.run(".", "--output", "all", "--jobs", "1")
    assert result.returncode == 0
    kept = re.search(r"first(x+)\n\[(\d+) bytes left out\]\n(x+)last", result.stdout)
    assert len(kept[1]) + int(kept[2]) + len(kept[3]) == 10_000_000


def test_names_are_short_unless_they_clash(project):
    project.write("def test_one(): pass\ndef test_same(): pass", "test_a.py")
    project.write("def test_same(): pass", "test_b.py")
    listing = project.run(".", "--list").stdout.split()
    assert listing == ["host", "test_one", "host", "test_a.py::test_same", "host", "test_b.py::test_same"]


def test_a_kernel_case_is_named_by_its_parameter_id(project):
    project.write("@pytest.mark.parametrize('case', ['matmul-q4_0'])\ndef test_it(case): pass", "kernel_cases.py")
    assert project.run("kernel_cases.py", "--list").stdout == "host    matmul-q4_0\n"


def test_the_projects_pytest_settings_apply(project):
    project.write("import warnings\ndef test_warns(): warnings.warn('careful')\ndef test_silent(): pass")
    (project.folder / "pytest.ini").write_text("[pytest]\naddopts = -q -ra -n auto\nfilterwarnings = error\n")
    result = project.run(".", "--jobs", "1", "--output", "all")
    assert result.stdout.splitlines()[-1] == "1 passed, 1 failed, 0 skipped"
    assert "--- output" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (". --filter nothing --jobs 1", 2, "matches none of 4 cases"),
        (". --case test_god --list", 2, "Did you mean 'test_good'?"),
        (". --case test_skipped", 1, "every case was skipped (no reason to)"),
        ("empty --jobs 1", 2, "no cases were found"),
        ("absent", 2, "absent does not exist"),
        (". --filter (", 2, "not a regular expression"),
        (". --jobs 0", 2, "--jobs"),
        (". --timeout nan", 2, "--timeout"),
        (". --junit link.xml", 2, "would overwrite an input"),
        (". --junit empty", 2, "cannot write"),
        (". --tx pigeon", 1, "cannot start the workers"),
    ],
)
def test_a_run_of_nothing_says_why(project, arguments, status, message):
    project.write(CASES)
    (project.folder / "empty").mkdir()
    (project.folder / "link.xml").symlink_to("test_cases.py")
    result = project.run(*arguments.split())
    assert result.returncode == status
    assert message in result.stderr
    assert len(result.stderr.splitlines()) <= 2
    assert "test_good" in (project.folder / "test_cases.py").read_text()


def test_an_input_error_in_collection_is_the_error_of_the_run(project):
    project.write("""
        from treadle.errors import InputError
        def pytest_generate_tests(metafunc):
            option = metafunc.config.getoption
            raise InputError(f"{option('--manifest').name} is bad; full={option('--full')}")
        def test_kernel(): pass
    """)
    (project.folder / "mine.toml").touch()
    result = project.run(".", "--manifest", "mine.toml", "--full", "--jobs", "1")
    assert (result.returncode, result.stdout) == (2, "")
    assert "mine.toml is bad; full=True" in result.stderr


def test_transports_get_a_copy_of_the_files(project, tmp_path_factory):
    project.write("@pytest.mark.parametrize('n', range(4))\ndef test_where(n): print('ran', __file__)")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    result = project.run("test_cases.py", "--tx", "popen", "--tx", f"popen//chdir={elsewhere}", "--output", "all")
    assert result.stdout.splitlines()[-1] == "4 passed, 0 failed, 0 skipped"
    copies = set(re.findall("ran (.*)", result.stdout))
    assert len(copies) == 2
    assert any(copy.startswith(str(elsewhere)) for copy in copies)


@pytest.mark.parametrize("name", ["my.py", "base.toml", "link.xml"])
def test_junit_spares_the_files_that_a_manifest_names(project, name):
    project.write("import treadle\n@treadle.op\ndef twice(x): return x + x", "my.py")
    (project.folder / "base.toml").write_text('extends = "treadle"')
    (project.folder / "m.toml").write_text('extends = "base.toml"\n[ops.twice]\nsource = "my.py:twice"')
    (project.folder / "link.xml").symlink_to("my.py")
    before = (project.folder / name).read_text()
    result = project.run("--manifest", "m.toml", "--junit", name)
    assert result.returncode == 2 and "would overwrite an input" in result.stderr
    assert (project.folder / name).read_text() == before


def test_junit_spares_the_model(project):
    (project.folder / "m.gguf").write_bytes(b"GGUF")
    result = project.run("--model", "m.gguf", "--junit", "m.gguf")
    assert result.returncode == 2 and "would overwrite an input" in result.stderr
    assert (project.folder / "m.gguf").read_bytes() == b"GGUF"


def test_a_bad_manifest_stops_the_suite_with_one_line(project):
    (project.folder / "manifest.toml").write_text("version = 1\nextend = 'treadle'\n")
    run = project.run("--manifest", "manifest.toml", "--list")
    assert run.returncode == 2 and "Did you mean 'extends'" in run.stderr and run.stderr.count("\n") == 1
