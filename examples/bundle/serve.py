"""Runs a bundle, which traces and compiles nothing.

treadle build manifest.toml --out kernels
python serve.py kernels
"""

import argparse

import numpy as np

import treadle

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("bundle")
parser.add_argument("--device", default="cpu")
options = parser.parse_args()
library, random = treadle.load_library(options.bundle), np.random.default_rng(0)

for width in (256, 4096):
    weight, gain = treadle.quantize(random.normal(size=(64, width)), "q8_0"), np.ones(width, np.float32)
    for tokens in (1, 7, 1000):
        x = random.standard_normal((tokens, width), np.float32)
        y = library.project(x, gain, weight, device=options.device)
        expected = np.maximum(x / np.sqrt((x * x).mean(-1, keepdims=True)) @ weight.dequantize().T, 0)
        error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
        print(f"{tokens} tokens of width {width}: relative error {error:.1e}")
        assert error < 1e-2
