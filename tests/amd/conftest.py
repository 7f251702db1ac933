import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def comgr_path():
    """A real comgr library. CI must have one; elsewhere, the tests that need it are skipped."""
    paths = pytest.importorskip("rocm.bindings.util.paths", reason="hip-python is for x86-64 Linux")
    path = Path(os.fsdecode(paths.get_library_path("amd_comgr")))
    if not path.is_file():
        (pytest.fail if "CI" in os.environ else pytest.skip)("comgr was not found: set ROCM_PATH (see docs/amd.md)")
    return path


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: takes many minutes, and runs only with -m exhaustive")


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and "exhaustive" not in item.config.option.markexpr:
        pytest.skip("runs only with -m exhaustive")
