import json
import re
from pathlib import Path

import pytest

from treadle.targets import Module

CK = {
    "tile_config": {
        "tile_m": {"min": 64, "max": 128, "step": 64},
        "tile_n": {"values": [64, 128]},
        "tile_k": {"values": [64, 512]},
        "warp_m": {"values": [1, 2]},
        "warp_n": {"values": [2]},
        "warp_k": {"values": [1]},
        "warp_tile_m": {"values": [32]},
        "warp_tile_n": {"values": [32]},
        "warp_tile_k": {"values": [16, 64]},
    },
    "trait_config": {"pipeline": {"values": ["compv3", "compv4"]}, "persistent": {"values": [False]}},
    "multi_abd_config": {"num_a_tensors": 2, "num_d_tensors": [0], "a_elementwise_op": "AddScale"},
    "k_block_per_cu": 2,
}
TUNE_CK = "tune gemm_multi_abd --sweep ck.json --target gfx942"


@pytest.fixture(autouse=True)
def ck_file(folder):
    Path("ck.json").write_bytes(json.dumps(CK, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(Module, "binary", None)
    monkeypatch.setattr("treadle.tuning.workers.Worker", None)


def names(printed):
    return re.findall(r"^(\S+-[0-9a-f]{10})  ", printed, re.MULTILINE)


def test_a_ck_file_is_expanded_and_accounted_for(command, no_compiling):
    status, printed = command(f"{TUNE_CK} --dry-run")
    assert status == 0
    assert len(set(names(printed))) == 6  # Three tiles, each with its operands combined in the loader and before it.
    assert re.search(r"a 128x128 tile with those waves, so \S+ is tried in its place", printed)
    assert {reason: int(count) for count, reason in re.findall(r"^ +(\d+)  (.+)", printed, re.MULTILINE)} == {
        "CDNA takes waves of 1x4x1, 2x2x1 or 4x1x1": 32,
        "gfx942 has no such f16 wave tile": 16,
        "the tiles do not fit shared memory": 8,
        "it gives the same kernels as another": 5,
    }
    assert "pipeline has no counterpart" in printed and "k_block_per_cu has no counterpart" in printed
    assert [path.name for path in Path().iterdir()] == ["ck.json"]


def test_names_follow_the_whole_configuration(command, no_compiling):
    first = set(names(command(f"{TUNE_CK} --dry-run")[1]))
    assert len(narrowed := set(names(command(f"{TUNE_CK} --dry-run --set tile_m=64")[1]))) == 4 and narrowed < first
    for change in "--set a_elementwise_op=MultiDAdd", "--dtype bf16", "--layout rrrr", "--target gfx90a":
        changed = names(command(f"{TUNE_CK} --dry-run {change}")[1])
        assert changed and first.isdisjoint(changed)


def test_every_listed_count_and_op_has_its_candidates(command, no_compiling):
    listed = "--set num_a_tensors=2,3,4 --set num_b_tensors=1 --set a_elementwise_op=AddScale,MultiDAdd"
    found = names(command(f"{TUNE_CK} --dry-run --set tile_m=64 --set tile_n=64 {listed}")[1])
    assert [sum(f"a_count{count}" in name for name in set(found)) for count in (2, 3, 4)] == [2, 2, 2]


def test_a_ck_sweep_builds_without_the_chip(command):
    status, printed = command(f"{TUNE_CK} --build-only --set tile_m=64 --set tile_n=64")
    assert status == 0 and "2 built" in printed.splitlines()


def test_a_toml_sweep_crosses_problems_and_settings(command, no_compiling):
    Path("sweep.toml").write_text(
        'version = 1\n[problem]\nm = [9, 16, 64]\nweight = ["q4_0", "Q4_0"]\n'
        '[settings]\nfamily = ["vector", "tiled", "other"]'
    )
    status, printed = command("tune matmul --sweep sweep.toml --target x86-avx2 --dry-run --route tiled")
    assert (status, len(names(printed))) == (0, 3)
    assert "repeats an earlier one" in printed and "no schedule offers family = other" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dtype f64", "float64"),
        ("--dtype fp4", "unknown dtype"),
        ("--target gfx999", "unknown target"),
        ("--layout rxrr", "layout"),
        ("--set warp_tile_k=64", "expands to nothing on gfx942: CDNA"),
        ("--set persistent=true", "no schedule offers persistent = true"),
        ("--set tile_m=0", "above 0"),
        ("--set tile_q=1", "unknown CK setting"),
        ("--set b_elementwise_op=Sum", "unknown b_op"),
        ("--m 0", "a size is 0"),
        ("--out absent/routes.toml", "folder that exists"),
    ],
)
def test_refusals_come_before_any_compile(command, no_compiling, options, message):
    status, printed = command(f"{TUNE_CK} --build-only {options}")
    assert status == 2 and message in printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "version = 1"),
        ("version = 1\n[setings]", "Did you mean 'settings'"),
        ("version = 1\n[settings]\ntokens = []", "tokens has no values"),
        ("version = 1\n[settings]\ntokns = 1", "Did you mean 'tokens'"),
        ("version = 1\n[problem]\nm = { min = 1, max = 9, step = 0 }", "positive `step`"),
        ("version = [", "neither TOML"),
    ],
)
def test_bad_sweep_files(command, no_compiling, text, message):
    Path("sweep.toml").write_text(text)
    status, printed = command("tune matmul --sweep sweep.toml --target host")
    assert status == 2 and message in printed


def test_the_output_may_not_be_an_input_or_another_kind_of_file(command, no_compiling):
    Path("sweep.toml").write_text("version = 1")
    Path("link.toml").symlink_to("sweep.toml")
    Path("other.toml").write_text("name = 'mine'")
    for out, message in ("sweep.toml", "overwrite the input"), ("link.toml", "overwrite"), ("other.toml", "not a file"):
        status, printed = command(f"tune matmul --sweep sweep.toml --target host --out {out}")
        assert status == 2 and message in printed
    assert (Path("sweep.toml").read_text(), Path("other.toml").read_text()) == ("version = 1", "name = 'mine'")


def test_a_sweep_may_ask_for_stream_k(command, no_compiling):
    Path("sweep.toml").write_text("version = 1\n[settings]\nstream_k = true")
    for sweep in "sweep.toml", "ck.json --set stream_k=true":
        line = f"tune gemm_multi_abd --sweep {sweep} --m 512 --n 512 --k 4096 --dry-run --target"
        status, printed = command(f"{line} sm_90")
        assert status == 0 and 0 < len(names(printed)) == printed.count(" stream-K, ")
        status, printed = command(f"{line} gfx942")
        assert status == 2 and "no schedule offers stream_k = true" in printed


def test_a_layout_turns_an_operands_scales_with_it(command, no_compiling):
    line = "tune gemm_scaled --m 512 --n 48 --k 4096 --layout rc --set kernel=tiled_direct --target sm_90 --dry-run"
    status, printed = command(line)
    assert status == 0 and names(printed)
