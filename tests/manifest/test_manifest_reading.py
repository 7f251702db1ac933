import os
import re
import sys

import pytest

import treadle
from treadle import InputError, ops
from treadle.graph import Compiled
from treadle.manifest import read_manifest
from treadle.suite.judge import judge
from treadle.suite.selection import kernel_cases


def rewrite(manifest, old, new):
    text = manifest.read_text(encoding="utf-8")
    assert old in text
    manifest.write_text(text.replace(old, new), encoding="utf-8")


def test_every_shipped_op_is_listed():
    shipped = {name: op for name, op in vars(ops).items() if isinstance(op, Compiled)}
    assert {name: entry.op for name, entry in read_manifest().entries.items()} == shipped


def test_a_file_saved_on_windows_gives_the_same_cases(manifest):
    before = list(kernel_cases(read_manifest(manifest).entry("capped_logits")))
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert list(kernel_cases(read_manifest(manifest).entry("capped_logits"))) == before
    assert before[0].startswith("capped_logits-q4_0-f32-vector-m1")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("formats =", "fromats =", "unknown key 'fromats'. Did you mean 'formats'"),
        ('{ shape = ["k"]', '{ shap = ["k"]', "arguments.gain: unknown key 'shap'. Did you mean 'shape'"),
        ("{ sizes =", "{ size =", "Did you mean 'sizes'"),
        ("[ops.", "[op.", "Did you mean 'ops'"),
        ('"f16"', '"q4_kk"', "Did you mean 'q4_k'"),
        ('kind = "weight"', 'kind = "wieght"', "Did you mean 'weight'"),
        ("arguments.gain", "arguments.gains", "Did you mean 'gain'"),
        ("cap = 30.0", "caps = 30.0", "Did you mean 'cap'"),
        ("n = 48, ", "", "needs a size for n"),
        ("n = 48", "n = -1", "Expected `int` >= 0"),
        ("n = 48", 'n = "6 * 8"', "Expected `int`, got `str`"),
        ("version = 1", "version = 2", "has version 2"),
        ("version = 1", "", "missing required field `version`"),
        ("version = 1", "version = ", "not valid TOML"),
        ("version = 1", 'version = 1\nextends = "manifest.toml"', "extends itself"),
        ("mes opérations.py", "gone.py", "gone.py does not exist"),
        (".py", ".py:softcap", "put @treadle.op above"),
        ('["Q4_0", "f16"]', "[]", "formats is empty"),
    ],
)
def test_a_mistake_is_named_in_one_line(manifest, old, new, message):
    rewrite(manifest, old, new)
    with pytest.raises(InputError, match=message) as raised:
        read_manifest(manifest)
    assert "\n" not in str(raised.value) and manifest.name in str(raised.value)


def test_an_error_in_a_source_names_its_line(manifest):
    (manifest.parent / "mes opérations.py").write_text("x = 1\ny = missing\n")
    with pytest.raises(InputError, match="at line 2: NameError"):
        read_manifest(manifest)


def test_a_quick_edit_of_the_same_length_is_seen(manifest, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    source = manifest.parent / "mes opérations.py"
    for cap in (3.0, 4.0):
        source.write_text(re.sub(r"cap=\S\.0", f"cap={cap}", source.read_text()))
        os.utime(source, (0, 0))
        entry = read_manifest(manifest).entry("capped_logits")
        assert entry.defaults["cap"] == cap
        del sys.modules[entry.op.function.__module__]


def test_a_manifest_extends_the_shipped_one(manifest):
    rewrite(
        manifest,
        "version = 1",
        'version = 1\nextends = "treadle"\nops.again = { like = "rope", source = "treadle.ops:rope" }',
    )
    library, listed = treadle.load_library(manifest), read_manifest(manifest)
    assert library.matmul is ops.matmul and library.capped_logits.__name__ == "capped_logits"
    assert listed.entry("again").variants == listed.entry("rope").variants
    with pytest.raises(AttributeError, match="Did you mean 'matmul'"):
        library.matmull  # noqa: B018


def test_a_users_op_gets_every_route_and_passes(manifest):
    cases = kernel_cases(read_manifest(manifest).entry("capped_logits")).values()
    by_route = {case.call.route: case for case in cases if case.call.format == "f16" and case.call.sizes["m"]}
    assert set(by_route) == {"vector", "skinny", "tiled"}
    for case in by_route.values():
        assert 0 < judge(case.call, treadle.runtime.open_device("cpu"), 0, case.layout).error < 1e-2
