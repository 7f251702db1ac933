import pytest

from treadle.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TREADLE_ROUTES", raising=False)
    return tmp_path


@pytest.fixture
def command(capsys):
    """Runs a command line, and returns its exit status and all that it printed."""

    def run(line):
        with pytest.raises(SystemExit) as ending:
            main(line.split())
        return ending.value.code, "".join(capsys.readouterr())

    return run
