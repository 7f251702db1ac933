import re

import pytest

# A machine with two NVIDIA GPUs and no AMD one. `opened` shows which processes touched a driver.
RUNTIME = """
    from types import SimpleNamespace
    import treadle.runtime as runtime
    from treadle.errors import DeviceError, InputError

    CHIPS = {"cpu": "host", "cuda:0": "sm_90", "cuda:1": "sm_90", "sim:sm_80": "sm_80"}
    runtime.opened = []

    def device_names(kind):
        runtime.opened.append(kind)
        return [name for name in CHIPS if name.startswith(kind)]

    def open_device(name):
        runtime.opened.append(name)
        pathlib.Path("touched").touch()
        if name == "cuda:9":
            ctypes.string_at(0)
        if name not in CHIPS:
            raise DeviceError("no AMD GPU") if name == "hip" else InputError(f"unknown device {name}")
        target = SimpleNamespace(name=CHIPS[name], features=frozenset(["bf16"] if "cuda" in name else []))
        return SimpleNamespace(name=name, target=target, memory_bytes=(80 if "cuda" in name else 4) << 30)

    runtime.device_names, runtime.open_device = device_names, open_device
"""

CASES = """
    def test_plain(): pass
    def test_anywhere(device): pass
    @pytest.mark.needs(feature="bf16")
    def test_feature(device): assert device.startswith("cuda")
    @pytest.mark.needs(memory=8 << 30)
    def test_memory(device): assert device.startswith("cuda")
    @pytest.mark.needs(device=("hip", "sim"))
    def test_kind(): pass
    @pytest.mark.needs(memory=1 << 60)
    def test_host_memory(): pass
"""


@pytest.fixture(autouse=True)
def fake_machine(project):
    project.write(RUNTIME, "conftest.py")


def test_unmet_needs_are_counted_skips_with_reasons(project):
    project.write(CASES)
    result = project.run(".", "--device", "cpu", "--device", "cuda", "--jobs", "1")
    assert result.stdout.splitlines()[-1] == "5 passed, 0 failed, 4 skipped"
    assert result.returncode == 0
    assert "SKIP test_feature@cpu: needs bf16, which cpu (host) lacks" in result.stdout
    assert "SKIP test_memory@cpu: needs 8 GiB of memory; cpu has 4 GiB" in result.stdout
    assert "SKIP test_kind: needs --device hip or sim" in result.stdout
    assert "of memory; the host has" in result.stdout


def test_list_tags_host_and_device(project):
    project.write(CASES)
    result = project.run(".", "--list", "--filter", "plain|anywhere|kind", "--device", "cpu", "--device", "sim:sm_80")
    assert result.stdout.splitlines() == [
        "host    test_plain",
        "host    test_anywhere@cpu",
        "device  test_anywhere@sim:sm_80",
        "device  test_kind",
    ]


def test_workers_spread_over_gpus_and_never_open_one(project):
    project.write("""
        import treadle.runtime
        @pytest.mark.parametrize("n", range(4))
        def test_where(n, device):
            assert not treadle.runtime.opened
            pytest.fail(f"ran on {device}", pytrace=False)
    """)
    result = project.run(".", "--device", "cuda", "--jobs", "2")
    pairs = re.findall(r"ran on (\S+)\n.* --case 'test_where\[\d\]' .*--device (\S+)", result.stdout)
    assert len(pairs) == 4
    assert set(pairs) == {("cuda:0", "cuda:0"), ("cuda:1", "cuda:1")}


@pytest.mark.parametrize(
    ("name", "status", "message"), [("hip", 1, "no AMD GPU"), ("tpu", 2, "unknown device"), ("cuda:9", 1, "SIGSEGV")]
)
def test_a_missing_device_is_an_error_even_if_no_case_needs_it(project, name, status, message):
    project.write("def test_plain(): pass")
    result = project.run(".", "--device", name, "--jobs", "1")
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


def test_plain_files_keep_their_own_device_fixture_and_open_nothing(project):
    project.write("""
        @pytest.fixture
        def device(): return "mine"
        def test_fixture(device): assert device == "mine"
        @pytest.mark.parametrize("device", ["given"])
        def test_parameter(device): assert device == "given"
    """)
    assert project.run(".", "--jobs", "1").stdout.splitlines()[-1] == "2 passed, 0 failed, 0 skipped"
    assert not (project.folder / "touched").exists()


@pytest.mark.parametrize("need", ["'cuda'", "device='cdua'", "feature='wgma'", "memroy=1", "memory='8 GB'"])
def test_a_misspelt_need_is_an_error(project, need):
    project.write(f"@pytest.mark.needs({need})\ndef test_typo(): pass")
    result = project.run(".", "--list")
    assert result.returncode == 2
    assert "test_typo" in result.stderr


def test_each_device_can_have_its_own_cases(project):
    project.write("""
        from treadle.suite.cases import per_device
        def pytest_generate_tests(metafunc):
            per_device(metafunc, "chip", lambda facts: {f"for-{facts.target}": facts.name})
        def test_chip(chip, device): assert chip == device
    """)
    result = project.run(".", "--device", "cpu", "--device", "sim:sm_80", "--jobs", "1")
    assert re.findall(r"PASS (\S+)", result.stdout) == ["test_chip[for-host]@cpu", "test_chip[for-sm_80]@sim:sm_80"]
