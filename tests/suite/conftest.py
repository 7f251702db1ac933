import os
import subprocess
import sys
import textwrap

import pytest

COMMAND = [sys.executable, "-c", "from treadle.cli import main; main()", "suite"]


class Project:
    """A user's folder of pytest files."""

    def __init__(self, folder):
        self.folder = folder
        # Other installed plugins only slow these runs down.
        self.environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "xdist.plugin"}

    def write(self, source, name="test_cases.py"):
        header = "import ctypes, os, pathlib, signal, subprocess, sys, time\nimport pytest\n"
        (self.folder / name).write_text(header + textwrap.dedent(source))

    def start(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*COMMAND, *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, start_new_session=True, **pipes)

    def run(self, *arguments):
        process = self.start(*arguments)
        stdout, stderr = process.communicate(timeout=120)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
