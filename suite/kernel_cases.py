"""The cases of a manifest's ops."""

import networkx  # noqa: F401  Route tables import it on first use, which would be once in every case's process.
import pytest

from treadle.errors import TreadleError
from treadle.manifest import read_manifest
from treadle.runtime import open_device
from treadle.suite.cases import per_device
from treadle.suite.devices import DeviceFacts
from treadle.suite.judge import judge
from treadle.suite.selection import KernelCase, kernel_cases


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    manifest, full = read_manifest(metafunc.config.getoption("--manifest")), metafunc.config.getoption("--full")

    def cases(device: DeviceFacts) -> dict[str, KernelCase]:
        if model := metafunc.config.getoption("--model"):
            from treadle.suite.model_calls import calls_of_model

            return {str(c): KernelCase(c) for c in calls_of_model(model, metafunc.config.getoption("--quantize"))}
        each = (kernel_cases(entry, device.name.startswith("sim:"), full) for entry in manifest.entries.values())
        return {name: case for own in each for name, case in own.items()}

    per_device(metafunc, "case", cases)


def test_kernel(device: str, case: KernelCase, seed: int) -> None:
    try:
        verdict = judge(case.call, open_device(device), seed, case.layout)
    except TreadleError as wrong:
        raise pytest.fail.Exception(str(wrong), pytrace=False) from None
    print(f"relative L2 error {verdict.error:.2g}; the limit is {verdict.limit:.2g}")
