"""The files beside a sweep's routes."""

import pytest

from treadle.errors import InputError
from treadle.tuning.results import Files


@pytest.mark.parametrize("name", ["best.csv", "best.png"])
def test_only_a_sweeps_own_files_are_replaced(tmp_path, name):
    files = Files.beside(tmp_path / "best.toml", [])
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name}, which no sweep wrote"):
        Files.beside(files.routes, [])
    files.write_table([], {})
    assert Files.beside(files.routes, []) == files
