import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

import treadle
from treadle import InputError, ops
from treadle.manifest import Call, read_manifest
from treadle.manifest.building import plan_all
from treadle.manifest.index import read_index
from treadle.manifest.stored_plans import restore_plan
from treadle.runtime import open_device
from treadle.suite.judge import WrongResult, judge
from treadle.targets import find_target

USE_WITHOUT_COMPILER = """
import sys
import numpy as np
import treadle
from treadle.graph.nodes import Graph
from treadle.lang.tracing import Trace
from treadle.targets import Module

Graph.__init__ = Trace.__init__ = Module._compile = None
library, random = treadle.load_library(sys.argv[1]), np.random.default_rng(0)
weight, gain = treadle.quantize(random.normal(size=(48, 64)) / 8, "q4_0"), random.uniform(0.5, 1.5, 64).astype("f")
for tokens in (0, 1, 2, 7, 33, 300, 5000):
    x = random.normal(size=(tokens, 64)).astype("f")
    expected = 2 * np.tanh((x / np.sqrt((x * x).mean(1, keepdims=True)) * gain) @ weight.dequantize().T / 2)
    for actual in (library.capped_logits(x, gain, weight), library.capped_logits(x, weight=weight, gain=gain, cap=2.0)):
        assert actual.shape == expected.shape and np.linalg.norm(actual - expected) <= 1e-2 * np.linalg.norm(expected)
"""


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_ino) for path in folder.iterdir()}


@pytest.fixture
def bundle(cli, manifest):
    assert cli("build --target host --out", manifest.parent / "out", manifest)[0] == 0
    return manifest.parent / "out"


def test_another_process_traces_and_compiles_nothing(bundle, tmp_path):
    (bundle.parent / "mes opérations.py").unlink()
    environment = os.environ | {"TREADLE_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", USE_WITHOUT_COMPILER, bundle], env=environment, check=True)
    assert not (tmp_path / "cache").exists()


def test_constants_checks_writes_and_pairs_of_results_survive(cli, tmp_path):
    assert cli("build --filter ^(rope_set_rows|add_rms_norm)$ --target host --out", tmp_path)[0] == 0
    library, random = treadle.load_library(tmp_path), np.random.default_rng(0)
    x, positions = random.normal(size=(20, 8, 128)).astype("f"), np.arange(20, dtype=np.int32)
    caches = np.zeros((2, 50, 8, 128), np.float16)
    library.rope_set_rows(caches[0], x, positions, positions + 30)
    ops.rope_set_rows(caches[1], x, positions, positions + 30)
    assert caches[0].any() and np.array_equal(*caches)
    with pytest.raises(InputError, match="holds 50"):
        library.rope_set_rows(caches[0], x, positions, positions + 31)
    rows = x.reshape(5, 4096)
    assert np.array_equal(library.add_rms_norm(rows, 2 * rows), ops.add_rms_norm(rows, 2 * rows))


@pytest.mark.parametrize("target", ["x86-avx2", "sm_90"])
def test_the_shipped_plans_serve_any_token_count(target):
    built = [entry for entry in read_manifest().entries.values() if entry.table.build]
    any_count = [entry for entry in built if "m" not in entry.table.build[0].sizes]
    assert any_count
    for entry in any_count:
        plans, table = plan_all([entry], find_target(target)).plans, entry.table.build[0]
        first = next(iter(plans.values()))
        for tokens in (0, 1, 6, 7, 12, 100, 4096, 5000, 1_000_003):
            sizes = {**first.sizes, **dict.fromkeys(table.any, 1000), "m": tokens}
            call = Call(entry, sizes, first.format, first.dtype)
            assert call.plan(target) in plans


MAPS = """version = 1

[ops.into]
source = "maps.py"
arguments = { x = { shape = ["m", "k"] }, y = { shape = ["m", "k"] }, z = { shape = ["m", "k"] } }
build = [{ sizes = { k = 96 } }]

[ops.subtract]
source = "maps.py"
reference = "maps.py:in_numpy"
arguments = { x = { shape = ["m", "k"] }, y = { shape = ["m", "k"] }, out = { shape = ["m", "k"], optional = true } }
variants.into = { out = true }
build = [{ sizes = { k = 96 }, variants = ["plain", "into"] }, { sizes = { k = 48 } }]

[ops.pair]
source = "maps.py"
arguments = { x = { shape = ["m", 96] }, y = { shape = ["m", 112] } }
"""


@pytest.fixture
def maps(tmp_path):
    (tmp_path / "maps.py").write_text(
        "import treadle\n"
        "in_numpy = lambda x, y: x - y\n"
        "subtract = treadle.op(lambda x, y: x - y)\n"
        "into = treadle.op(lambda x, y, z: subtract(x, y, out=z))\n"
        "pair = treadle.op(lambda x, y: (x + 1, y + 1))\n"
    )
    (tmp_path / "maps.toml").write_text(MAPS)
    return tmp_path / "maps.toml"


def test_maps_that_share_code_keep_their_own_arguments(cli, maps, tmp_path):
    assert cli("build --filter into|subtract --target host --out", tmp_path / "out", maps)[0] == 0
    library = treadle.load_library(tmp_path / "out")
    for tokens in (1, 7, 3000, 50_000):
        x = np.arange(tokens * 96, dtype="f").reshape(tokens, 96)
        y, (z, out) = np.ones_like(x), np.zeros((2, *x.shape), "f")
        results = library.subtract(x, y), library.into(x, y, z), library.subtract(x, y, out=out)
        assert all(np.array_equal(result, x - 1) for result in (*results, z, out))
    with pytest.raises(InputError, match="overlaps"):
        library.subtract(x, y, out=x)
    with pytest.raises(InputError, match="simulate the ops, load their manifest"):
        library.subtract(x, y, device="sim:sm_90")
    with pytest.raises(InputError, match="subtract-f32-k96, subtract-f32-k96-into, subtract-f32-k48"):
        library.subtract(x[0], y[0])


def test_a_listed_out_is_judged_by_the_reference(maps):
    call = Call(read_manifest(maps).entries["subtract"], {"m": 3, "k": 96}, None, "f32", "into")
    judge(call, open_device("cpu"), 0)
    maps.with_name("wrong.py").write_text("in_numpy = lambda x, y: x + y")
    maps.write_text(MAPS.replace("maps.py:in_numpy", "wrong.py:in_numpy"))
    with pytest.raises(WrongResult, match="out"):
        judge(replace(call, entry=read_manifest(maps).entries["subtract"]), open_device("cpu"), 0)


def test_a_plan_between_two_powers_of_two_is_built(maps):
    """One of the two maps outgrows the caches at 37,450 tokens, and the other at 43,691."""
    entry, target = read_manifest(maps).entries["pair"], find_target("x86-avx2")
    plans = plan_all([entry], target).plans
    found = {Call(entry, {"m": tokens}, None, "f32").plan(target) for tokens in (33_000, 40_000, 60_000)}
    assert len(found) == 3 and found <= plans.keys()


def test_a_call_that_was_not_built_is_refused(bundle):
    weight, x = treadle.quantize(np.ones((48, 32)), "q4_0"), np.ones((1, 32), "f")
    with pytest.raises(InputError, match=r"not built for .*x=f32\[1, 32\].*\n.*capped_logits-q4_0-f32-k64-n48"):
        treadle.load_library(bundle).capped_logits(x, x[0], weight)


@pytest.mark.parametrize(("target", "instruction"), [("sm_87", "mma.sync"), ("gfx90a", "v_mfma")])
def test_another_chips_bundle_builds_here_and_is_refused(cli, manifest, tmp_path, target, instruction):
    assert cli("build --target", target, "--out", tmp_path / "out", manifest)[0] == 0
    assert any(instruction in path.read_text() for path in (tmp_path / "out").glob("*.s"))
    with pytest.raises(InputError, match=f"built for {target}, which this machine cannot run"):
        treadle.load_library(tmp_path / "out")


def test_a_bundle_holds_maps(cli, sm_90, tmp_path):
    """The simulator cannot load compiled code, so only a real GPU runs it."""
    assert cli("build --filter ^gemm_batched$ --target sm_90 --out", tmp_path)[0] == 0
    (stored,) = read_index(tmp_path).targets.values()
    launches = [launch for plan in stored.plans for launch in restore_plan(plan)[0].launches]
    words = [(name, launch) for launch in launches for name in stored.kernels[launch.schedule.key].parameters]
    assert any(name.endswith(".row_stride") for name, _ in words)
    assert all(name in launch.arguments for name, launch in words)
    if not sm_90.startswith("sim"):
        a, b = np.random.default_rng(0).integers(-2, 3, (2, 8, 128, 128)).astype("e")
        found = treadle.load_library(tmp_path).gemm_batched(a, b, transpose_b=True, device=sm_90)
        assert np.array_equal(found, a @ b.swapaxes(1, 2))


def test_another_version_and_damaged_code_are_refused(bundle):
    next(bundle.glob("*.o")).write_bytes(b"short")
    with pytest.raises(InputError, match="missing or damaged"):
        treadle.load_library(bundle)
    (bundle / "index.json").write_text('{"version": 2, "treadle": "9.0", "targets": 5}')
    with pytest.raises(InputError, match="version 2 bundle"):
        treadle.load_library(bundle)


@pytest.mark.parametrize("expression", ["s0.real", "s0 ** 2", "abs(s0)", "'text'", "s0 +", "s99"])
def test_only_sizes_are_evaluated(bundle, expression):
    index = read_index(bundle)
    index.targets["host"].plans[0].guards.append(expression)
    (bundle / "index.json").write_bytes(msgspec.json.encode(index.sealed()))
    weight, x = treadle.quantize(np.ones((48, 64)), "q4_0"), np.ones((1, 64), "f")
    with pytest.raises(InputError, match="is not a size"):
        treadle.load_library(bundle).capped_logits(x, x[0], weight)


def test_a_rebuild_redoes_only_what_changed(cli, manifest, bundle):
    (bundle / "notes.s").write_text("mine")
    before = contents(bundle)
    manifest.write_text(manifest.read_text("utf-8").replace('["Q4_0"] }', '["Q4_0"], variants = ["wide"] }'), "utf-8")
    assert cli("build --target host --out", bundle, manifest)[0] == 0
    after = contents(bundle)
    kept = before.keys() & after.keys() - {"index.json"}
    assert all(before[name] == after[name] for name in kept) and {"notes.s"} < kept
    assert any("-pack-" in name for name in kept) and not any("-tiled-" in name for name in kept)
    assert len(after) == len(before)


def test_a_failed_build_leaves_the_old_bundle_whole(cli, manifest, bundle, monkeypatch):
    before, written, write = contents(bundle), [], Path.write_bytes

    def fill_the_disk(path, content):
        written.extend([path] * (path.parent == bundle))
        if len(written) > 3:
            raise OSError(28, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    status, _, errors = cli("build --target portable --out", bundle, manifest)
    assert status == 1 and "No space left" in errors and contents(bundle) == before


def test_out_is_never_an_input_or_someone_elses_folder(cli, manifest, tmp_path):
    (tmp_path / "link").symlink_to(manifest)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "index.json").write_text('{"version": 1}')
    before = manifest.read_bytes()
    for out in (manifest, tmp_path / "link", manifest.parent, tmp_path / "site"):
        assert cli("build --out", out, manifest)[0] == 2
    assert manifest.read_bytes() == before and (tmp_path / "site" / "index.json").read_text() == '{"version": 1}'
