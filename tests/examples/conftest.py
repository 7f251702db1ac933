import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    """Runs an example in the test's own folder, and returns what it printed."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run
