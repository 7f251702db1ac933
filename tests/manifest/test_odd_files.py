"""Files that are saved oddly, too large or damaged. Those of models are fuzzed in tests/models."""

import json
import random
import re
from contextlib import suppress

import numpy as np
import pytest
import tomli_w

import treadle
from treadle import InputError, hipdnn
from treadle.manifest import read_manifest
from treadle.manifest.index import read_index
from treadle.routing.tuned import read_routes
from treadle.targets import find_target
from treadle.tuning.candidates import expand
from treadle.tuning.ck import ck_sweep
from treadle.tuning.sweep import own_sweep, read_file

MANIFEST = {
    "version": 1,
    "imports": ["treadle.ops"],
    "ops": {
        "norm": {
            "source": "treadle.ops:rms_norm",
            "arguments": {"x": {"shape": [2, ["k", 2]]}, "gain": {"shape": [8], "kind": "gain", "optional": True}},
            "variants": {"fine": {"eps": 1e-9}},
            "shapes": [{"k": 4}],
            "build": [{"sizes": {"k": 4}, "any": [], "dtypes": ["F32"], "variants": ["plain"]}],
        }
    },
}
SWEEP = {
    "version": 1,
    "problem": {"m": [16], "n": 64, "k": 256, "weight": "Q4_K", "variant": "bias", "precision": "default"},
    "settings": {"family": ["skinny", "tiled"], "tile_m": {"min": 16, "max": 64, "step": 16}},
}
_SIZES = {"tile": (64, 64, 64), "warp": (2, 2, 1), "warp_tile": (32, 32, 16)}
CK = {
    "tile_config": {f"{part}_{axis}": {"values": [n]} for part in _SIZES for axis, n in zip("mnk", _SIZES[part])},
    "trait_config": {"persistent": {"values": [False]}},
    "multi_abd_config": {"num_a_tensors": 2, "a_elementwise_op": "AddScale"},
}
_WINNER = {"key": "0", "problem": "é", "chip": "sm_90", "edge": "tiled", "setting": {"n": 1}, "name": "a"}
ROUTES = {"version": 1, "routes": [_WINNER | {"microseconds": 1.5}]}
GRAPH = {
    **dict.fromkeys(["io_data_type", "compute_data_type"], "float"),
    "nodes": [{"inputs": {"operation": "relu_fwd", "in_0_tensor_uid": 1}, "outputs": {"out_0_tensor_uid": 2}}],
    "tensors": [{"uid": uid, "dims": [2, 4], "strides": [4, 1]} for uid in (1, 2)],
}


def candidates(op, sweep):
    return [candidate.name for candidate in expand(op, None, sweep, find_target("gfx942"), None, 2).candidates]


#: Each file's content, what Treadle makes of it, and how many damaged copies to try.
FILES = {
    "manifest.toml": (MANIFEST, lambda path: [entry.table for entry in read_manifest(path).entries.values()], 300),
    "sweep.toml": (SWEEP, lambda path: candidates("matmul", own_sweep(read_file(path))), 60),
    "ck.json": (CK, lambda path: candidates("gemm_multi_abd", ck_sweep(read_file(path))), 40),
    "routes.toml": (ROUTES, read_routes, 200),
    "graph.json": (GRAPH, lambda path: hipdnn.plan(path).graph, 200),
}
_ODD = [0, -1, 3, 2**31, 2**64, 0.5, float("nan"), True, "", "k", "\0", "é", [], [[]], [0], ["x", 1], {}, {"a": 1}]


def spelt(name, content):
    return tomli_w.dumps(content) if name.endswith(".toml") else json.dumps(content, indent=1)


def mutated(content, generator):
    """With one value, at any depth, replaced or left out."""
    if not isinstance(content, dict | list) or not content or generator.random() < 0.1:
        return generator.choice(_ODD)
    copy = content.copy()
    key = generator.choice(list(content) if isinstance(content, dict) else range(len(content)))
    copy[key] = mutated(content[key], generator)
    if generator.random() < 0.05:
        del copy[key]
    return copy


def damaged(name, content, count):
    generator, whole = random.Random(0), spelt(name, content).encode()
    for _ in range(count):
        if generator.random() < 0.75 and isinstance(other := mutated(content, generator), dict):
            yield spelt(name, other).encode()
        else:
            start, patch = generator.randrange(len(whole)), generator.choice([b"", b"\xff", b"[" * 5000, b"9" * 5000])
            yield whole[:start] + patch + whole[start + generator.choice([0, 1, len(whole)]) :]


def write(path, content):
    path.unlink(missing_ok=True)  # Some file systems flush a file that is truncated, which is slow.
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("name", FILES)
def test_a_file_saved_on_windows_reads_the_same(name, tmp_path):
    content, use, _ = FILES[name]
    text = spelt(name, content)
    expected = use(write(tmp_path / name, text.encode()))
    assert expected == use(write(tmp_path / f"données (2) {name}", text.replace("\n", "\r\n").encode("utf-8-sig")))


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_read_or_raises_our_error(name, tmp_path):
    (content, use, count), read = FILES[name], 0
    for text in damaged(name, content, count):
        with suppress(InputError):
            use(write(tmp_path / name, text))
            read += 1
    assert 0 < read < count / 2


def test_no_damage_to_an_index_reaches_a_kernel(cli, tmp_path):
    manifest, out = write(tmp_path / "manifest.toml", tomli_w.dumps(MANIFEST).encode()), tmp_path / "out"
    assert cli("build --target host --out", out, manifest)[0] == 0
    whole, content = read_index(out), json.loads((out / "index.json").read_text())
    for text in damaged("index.json", content, 300):
        with suppress(InputError):
            assert read_index(write(out / "index.json", text).parent) == whole
    write(out / "index.json", json.dumps(content, indent=2, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig"))
    assert np.allclose(treadle.load_library(out).norm(np.full((2, 8), 3, np.float32)), 1)


@pytest.mark.parametrize("name", FILES)
def test_a_huge_file_is_refused_unread(name, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(InputError, match=r"larger than \d+ MiB"):
        FILES[name][1](tmp_path / name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "1"}, "needs version = 1, not '1'"),
        ({"problem": {"m": {"min": 1, "max": 10**9}}}, "more than 10,000 values"),
        ({"problem": {size: {"min": 1, "max": 100} for size in "mn"}}, "10,000 problems, and the limit is 4,096"),
        ({"settings": {f"key{number}": 1 for number in range(65)}}, "the limit is 64"),
        ({"problem": {"m": {"min": 1, "maks": 4}}}, "unknown key of problem.m: 'maks'"),
        ({"problem": {"m": {"min": 1, "max": 4, "stpe": 2}}}, "Did you mean 'step'"),
        ({"problem": {"m": 2**31}}, r"below 2\^30"),
        ({"problem": {"wieght": "q4_0"}}, "Did you mean 'weight'"),
    ],
)
def test_a_sweeps_fault_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        candidates("matmul", own_sweep(SWEEP | changes))


def test_a_count_of_tensors_is_refused_before_each_is_traced():
    with pytest.raises(InputError, match="stacks 5000 matrices"):
        candidates("gemm_multi_abd", ck_sweep(CK | {"multi_abd_config": {"num_a_tensors": 5000}}))


@pytest.mark.parametrize("key", ["tile_config", "warp_tile_k"])
def test_a_misspelt_ck_key_names_the_right_one(key):
    with pytest.raises(InputError, match=f"Did you mean '{key}'"):
        candidates("gemm_multi_abd", ck_sweep(json.loads(re.sub(key, f"{key}g", json.dumps(CK)))))
