import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TREADLE_ROUTES", raising=False)
    return tmp_path


@pytest.fixture
def command(cli):
    """Runs a command line, and returns its exit status and all that it printed."""

    def run(line):
        status, output, errors = cli(line)
        return status, output + errors

    return run
