"""The cases of a manifest's ops, or of a model's steps."""

from collections.abc import Mapping

import networkx  # noqa: F401  Route tables import it on first use, which would be once in every case's process.
import pytest

from treadle.errors import TreadleError
from treadle.manifest import read_manifest
from treadle.models.checkpoint import open_checkpoint
from treadle.models.planning import StepClass
from treadle.runtime import open_device
from treadle.suite.cases import per_device
from treadle.suite.devices import DeviceFacts
from treadle.suite.judge import judge
from treadle.suite.model_steps import ModelJudge, model_cases
from treadle.suite.selection import KernelCase, kernel_cases


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    manifest, full = read_manifest(metafunc.config.getoption("--manifest")), metafunc.config.getoption("--full")

    def cases(device: DeviceFacts) -> Mapping[str, KernelCase | StepClass]:
        if model := metafunc.config.getoption("--model"):
            return model_cases(open_checkpoint(model), device.name)
        each = (kernel_cases(entry, device.name.startswith("sim:"), full) for entry in manifest.entries.values())
        return {name: case for own in each for name, case in own.items()}

    per_device(metafunc, "case", cases)


def test_kernel(device: str, case: KernelCase | StepClass, seed: int, pytestconfig: pytest.Config) -> None:
    try:
        if isinstance(case, StepClass):
            model, quantize = map(pytestconfig.getoption, ("--model", "--quantize"))
            verdict = ModelJudge(open_checkpoint(model), quantize, open_device(device), seed)(case)
        else:
            verdict = judge(case.call, open_device(device), seed, case.layout)
    except TreadleError as wrong:
        raise pytest.fail.Exception(str(wrong), pytrace=False) from None
    if verdict.limit:  # A chosen token has no error to measure.
        print(f"relative L2 error {verdict.error:.2g}; the limit is {verdict.limit:.2g}")
