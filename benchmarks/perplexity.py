"""Perplexity of GGUF models on a text, beside that of llama.cpp's `llama-perplexity` on the same windows.

python benchmarks/perplexity.py TEXT MODEL.gguf... [--windows N] [--peer PATH] [--device D]
"""

import argparse
import re
import subprocess
from pathlib import Path

import numpy as np

import treadle

WINDOW = 512


def perplexity(path: Path, text: Path, windows: int, device: str) -> float:
    """Each window starts from an empty cache, and only its second half is scored."""
    model = treadle.load_model(path, device=device)
    start = model.tokenizer.encode("")  # BOS, if the model has one.
    tokens = model.tokenizer.encode(text.read_text(encoding="utf-8"))
    if len(tokens) < windows * WINDOW:
        raise SystemExit(f"{text} has {len(tokens)} tokens, and {windows} windows need {windows * WINDOW}")
    losses = []
    for window in np.reshape(tokens[: windows * WINDOW], (windows, WINDOW)):
        window[: len(start)] = start
        logits = model.logits(window)[WINDOW // 2 : -1].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), window[WINDOW // 2 + 1 :]])
    return float(np.exp(np.mean(losses)))


def peer_perplexity(program: str, path: Path, text: Path, windows: int) -> float:
    command = [program, "-m", path, "-f", text, "-c", str(WINDOW), "--chunks", str(windows), "-t", "1"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", ended.stdout + ended.stderr)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--peer", default="llama-perplexity")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    for path in given.models:
        ours = perplexity(path, given.text, given.windows, given.device)
        theirs = peer_perplexity(given.peer, path, given.text, given.windows)
        print(f"{path.name}: Treadle {ours:.4f}, llama.cpp {theirs:.4f}, {ours / theirs - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
