"""The suite's case for each instruction record."""

import shutil
import subprocess
from dataclasses import replace

import pytest

from treadle.runtime import open_device
from treadle.runtime.simulator import Simulator
from treadle.suite.record_cases import check_record, record_words
from treadle.targets import Module, find_target, target_names

GPUS = [name for name in target_names() if find_target(name).is_gpu]


@pytest.mark.parametrize("name", ["cpu", *(f"sim:{name}" for name in GPUS)])
def test_every_record_does_what_its_meaning_says(name):
    device = open_device(name)
    for word in record_words(device.target):
        check_record(device, word, seed=0)


def test_a_record_with_no_case_fails():
    device = Simulator("sm_80")
    device.target = replace(device.target, records={"novel": device.target.records["commit_copies"]})
    with pytest.raises(pytest.fail.Exception, match="'novel' of sm_80 has no case"):
        check_record(device, "novel", seed=0)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs NVIDIA's ptxas")
def test_the_record_cases_assemble(tmp_path):
    modules = {}

    class Recording(Simulator):
        def load(self, kernels):
            modules.update((module.key, module) for module in (Module.of(each, self.target) for each in kernels))
            return super().load(kernels)

    device = Recording("sm_90")
    for word in record_words(device.target):
        check_record(device, word, seed=0)
    assert modules
    for module in modules.values():
        (tmp_path / "case.ptx").write_bytes(module.binary())
        ended = subprocess.run(["ptxas", "-arch", "sm_90a", "case.ptx"], cwd=tmp_path, capture_output=True, text=True)
        assert (ended.returncode, ended.stderr) == (0, "")
