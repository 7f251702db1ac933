from itertools import combinations, product

import numpy as np
import pytest

from treadle.manifest import read_manifest
from treadle.motifs.formats import FORMATS
from treadle.suite.covering import covering
from treadle.suite.selection import kernel_cases


@pytest.mark.parametrize("counts", [(1, 1), (3, 3, 3, 3), (17, 3, 3, 2, 9, 3, 4, 4)])
def test_every_pair_meets_in_few_rows(counts):
    rows = covering(counts)
    for a, b in combinations(range(len(counts)), 2):
        assert {(row[a], row[b]) for row in rows} == set(product(range(counts[a]), range(counts[b])))
    assert len(rows) <= 1.5 * np.prod(sorted(counts)[-2:])


@pytest.mark.parametrize("simulated", [False, True])
def test_every_format_meets_every_route(simulated):
    calls = [case.call for case in kernel_cases(read_manifest().entry("matmul"), simulated).values()]
    assert {(c.format, c.route) for c in calls} == set(product([*FORMATS, "array"], ["vector", "skinny", "tiled"]))
    assert {call.sizes["m"] for call in calls} >= {0, 1, 2, 8, 9, 16, 17, 64, 65}


def test_full_crosses_everything():
    entry = read_manifest().entry("matmul_residual")
    calls = [case.call for case in kernel_cases(entry, full=True).values()]
    crossed = {(c.format, c.dtype, c.route, c.precision, c.sizes["m"], c.sizes["n"]) for c in calls}
    assert len(crossed) == len(entry.formats) * 3 * 3 * 2 * len(entry.tokens) * len(entry.shapes)
