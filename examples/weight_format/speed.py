"""Checks and times `matmul` in nf4 beside iq4_nl, the built-in format that also has a codebook of sixteen."""

import argparse
from pathlib import Path

from treadle.bench.calls import CallBench
from treadle.manifest import describe_call
from treadle.runtime import open_device
from treadle.runtime.timing import interleaved_seconds

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 512])
parser.add_argument("--width", type=int, default=4096, help="N and K")
options = parser.parse_args()
device, manifest = open_device(options.device), Path(__file__).with_name("manifest.toml")

print(f"{device.description}\n{'tokens':>6}{'nf4, us':>12}{'iq4_nl, us':>12}{'time ratio':>12}")
for tokens in options.tokens:
    sizes = {"m": tokens, "n": options.width, "k": options.width}
    calls = [describe_call("matmul", sizes, weight, manifest=manifest) for weight in ("nf4", "iq4_nl")]
    # Each runs over enough copies of its weight that none stays in the cache.
    rotations = [CallBench(call, device, with_peers=False).ours for call in calls]
    seconds = interleaved_seconds(device, [rotation.run for rotation in rotations])
    new, built_in = (1e6 * time / rotation.calls for time, rotation in zip(seconds, rotations))
    print(f"{tokens:6}{new:12.1f}{built_in:12.1f}{new / built_in:12.2f}", flush=True)
