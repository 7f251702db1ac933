"""AMD's records against facts from elsewhere: lane layouts from AMD's tools, and encodings as LLVM reads them."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from treadle import lang
from treadle.targets import Module, find_target
from treadle.targets.amd import CHIPS

LAYOUTS = {
    chip: layout
    for layout in tomllib.loads(Path(__file__).with_name("layouts.toml").read_text())["layout"]
    for chip in layout["chips"]
}
FAMILIES = ["gfx90a", "gfx942", "gfx950", "gfx1151", "gfx1201", "gfx1250"]


def assembly_of(record, target):
    def body():
        lane = lang.thread_index()
        own = [lang.pointer(f"in{i}", dtype) + lane * lanes for i, (dtype, lanes) in enumerate(record.operands)]
        result = lang.run(record, *(start.load(lanes) for start, (_, lanes) in zip(own, record.operands)))
        (lang.pointer("out", result.dtype) + lane * result.lanes).store(result)

    return Module.of(lang.trace("one", body, target, target.wave), target).assembly()


def places(table):
    digits = np.array([[int(digit, 32) for digit in lane] for lane in table.split()])
    return digits[:, ::2], digits[:, 1::2]


def as_amd_computes(layout, first, second, sums):
    matrices = []
    for operand, fragments in (("a", first), ("b", second)):
        rows, columns = places(layout[operand])
        matrices.append(np.full((rows.max() + 1, columns.max() + 1), np.nan))
        matrices[-1][rows, columns] = fragments
        np.testing.assert_array_equal(matrices[-1][rows, columns], fragments, "lanes that share an element differ")
    return sums + (matrices[0] @ matrices[1])[places(layout["c"])]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", [lang.f16, lang.bf16], ids=str)
def test_matrix_layouts_give_the_product_under_amds_tables(chip, dtype):
    target, random = find_target(chip), np.random.default_rng(0)
    matrix, lanes = target.matrices[dtype], np.arange(target.wave)[:, None]
    a, b, c = (random.integers(-99, 99, shape) for shape in ((16, matrix.depth), (matrix.depth, 16), (16, 16)))

    def fragments(values, name):
        return values[getattr(matrix, name)(lanes, np.arange(matrix.slots(name)))]

    operands = [fragments(c, "c"), fragments(a, "a"), fragments(b, "b")]
    passed = [operands[int(place)] for place in re.findall(r"\{(\d)\}", matrix.instruction.spelling.call)]
    np.testing.assert_array_equal(as_amd_computes(LAYOUTS[chip], *passed), fragments(a @ b + c, "c"))
    assert f"\t{LAYOUTS[chip]['instructions'][dtype is lang.bf16]} " in assembly_of(matrix.instruction, target)


@pytest.mark.parametrize("chip", FAMILIES)
def test_exchanges_are_encoded_for_the_right_partner(chip):
    target = find_target(chip)
    expected = {1: r"quad_perm:\[1,0,3,2\]", 2: r"quad_perm:\[2,3,0,1\]", 16: r"swizzle\(SWAP,16\)"}
    if target.wave == 64:
        expected |= {4: r"swizzle\(SWAP,4\)", 8: r"swizzle\(SWAP,8\)", 32: r"(?s)v_mbcnt_hi.*0x80.*ds_bpermute"}
    else:
        expected |= {4: "row_xmask:4 ", 8: "row_xmask:8 "}
    for mask, pattern in expected.items():
        assert re.search(pattern, assembly_of(target.records["shuffle_xor"](mask), target)), mask


@pytest.mark.parametrize("chip", FAMILIES)
def test_plain_records_become_their_instructions(chip):
    target = find_target(chip)
    expected = {"shuffle": "ds_bpermute", "first_lane": "v_readfirstlane", "permute_bytes": "v_perm_b32"}
    expected |= {"exp2": "v_exp_f32", "dot_signed": "v_dot4c?_i32_i8", "dot_unsigned": r"_iu8 .* neg_lo:\[0,1,0\]"}
    for word, record in target.records.items():
        if word != "shuffle_xor":
            assert re.search(expected[word], assembly_of(record, target)), word


def test_llvm_folds_a_byte_permutation_to_its_meaning():
    target, words = find_target("gfx942"), (0x13121110, 0x17161514, 0x06010704)

    def body():
        lang.pointer("out", lang.u32).store(lang.run("permute_bytes", *words))

    meant = target.records["permute_bytes"].meaning(*np.array(words, np.uint32).reshape(3, 1, 1)).item()
    assert meant == 0x16111714
    assert hex(meant) in Module.of(lang.trace("one", body, target, 64), target).assembly()
