import json
import re
import shutil
import subprocess
import sys

import pytest


def test_starting_imports_nothing_heavy():
    script = "import sys\nfrom treadle.cli import main\ntry: main()\nfinally: print(*sys.modules, file=sys.stderr)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Commands:" in run.stdout and not {"numpy", "llvmlite", "pytest", "networkx"} & set(run.stderr.split())


def test_route_as_json(cli):
    status, output, _ = cli("route matmul --m 4 --n 4096 --k 4096 --weight Q4_K --target sm_90 --json")
    route = json.loads(output)
    assert (status, route["family"]) == (0, "skinny") and route["kernels"]
    assert {lost["family"] for lost in route["rejected"] if lost["reason"]} >= {"vector", "tiled"}


def test_route_takes_other_dimensions(cli):
    assert "S<=2048" in cli("route attention --size s=2000 --variant causal")[1]


@pytest.mark.parametrize(
    ("target", "instruction", "resources"),
    [
        ("x86-avx512", "vpdpbusd", r"[1-9]\d* vector registers, \d+ spills"),
        ("arm-neon", "dot", r"[1-9]\d* vector registers, \d+ spills"),
        ("gfx942", "v_mfma", r"[1-9]\d* vector and \d+ scalar registers, \d+ spills"),
        (
            "sm_80",
            "mma.sync",
            r"[1-9]\d* registers, \d+ bytes of spills" if shutil.which("ptxas") else "not on the PATH",
        ),
    ],
)
def test_show_assembly(cli, target, instruction, resources):
    status, output, _ = cli(f"show matmul --m 4 --weight q4_0 --target {target} --asm")
    assert status == 0 and instruction in output and re.search(resources, output)


def test_show_ir(cli):
    assert "kernel reduce(" in cli("show rms_norm --k 64 --ir")[1]


def test_devices_accounts_for_every_kind(cli):
    assert re.fullmatch(r"cpu .*threads.*\n(cuda.*\n)+(hip.*\n)+sim:TARGET .*sm_90.*\n", cli("devices")[1])


def test_check_prints_error_and_speed(cli):
    status, output, _ = cli("build --filter ^rope$ --target host --check")
    assert status == 0 and re.search(r"rope-f32-m1\S+ +\d\.\de-0[78] +1\.0e-05 +[\d.]+ us", output)


def test_a_failed_check_writes_no_bundle(cli, monkeypatch, tmp_path):
    from treadle.motifs.rope import Partner
    from treadle.suite.reference import hooks

    monkeypatch.setitem(hooks.HOOKS, Partner, lambda operation, node, x: x)
    status, output, _ = cli(f"build --filter ^rope$ --target host --check --out {tmp_path}/out")
    assert status == 1 and "FAILED" in output and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("rout", 2, "No such command"),
        ("route matmul --m many", 2, "--m"),
        ("route matmul --size k", 2, "as in --size s=4096"),
        ("route matmul --route fast", 2, "unknown route 'fast'"),
        ("show matmul --ir --asm", 2, "choose one"),
        ("build --target sm_9", 2, "unknown target"),
        ("build --filter nothing", 2, "matches none"),
        ("build --filter (", 2, "not a regular expression"),
        ("build missing.toml", 2, "cannot read the manifest"),
        ("build --target sm_87 --check", 1, "needs the hardware"),
    ],
)
def test_an_expected_error_is_two_lines_at_most(cli, line, status, message):
    actual, output, error = cli(line)
    assert (actual, output) == (status, "") and message in error and len(error.splitlines()) <= 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bench matmul --prompt 4", "--prompt needs --model"),
        ("bench --m 4", "--m needs an OP"),
        ("bench matmul --model x", "not both"),
        ("bench matmul --m 0 --device cpu", "a size is 0"),
        ("bench matmul --plot notes.txt", ".png"),
        ("bench --profile", "--profile needs an OP or --model"),
        ("bench matmul --profile --plot a.png", "draws no chart"),
        ("route matmul --plot notes.txt", ".png"),
        ("build --quantize q4_0", "--quantize needs --model"),
        ("suite --quantize q4_0", "--quantize needs --model"),
    ],
)
def test_wrong_use(cli, line, words):
    status, _, error = cli(line)
    assert status == 2 and words in error
