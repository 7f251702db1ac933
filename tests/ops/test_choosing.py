"""Argmax, top-k and sampling."""

import numpy as np
import pytest
from oracle import assert_close, normal, softmax

from treadle import ops


@pytest.mark.parametrize("width", [1, 37, 8192])
def test_argmax(kind_of_device, width):
    logits = normal(3, width) - 10
    np.testing.assert_array_equal(ops.argmax(logits, device=kind_of_device), logits.argmax(1))


def test_the_first_of_equals_wins_and_a_nan_never_does(device):
    logits = np.float32([[1, 5, 5, 0], [np.nan, -np.inf, -3, np.nan], [-np.inf] * 4, [-0.0, 0.0, -1, -1], [np.nan] * 4])
    assert ops.argmax(logits, device=device).tolist() == [1, 2, 0, 0, 0]
    assert ops.top_k(logits, 2, device=device)[1].tolist() == [[1, 2], [2, 1], [0, 1], [0, 1], [0, 1]]


@pytest.mark.parametrize("width", [100, 4098])
def test_ties_and_nans_in_rows_of_several_rounds(kind_of_device, width):
    kinds = np.float32([np.nan, -np.inf, -1, 0, np.inf])
    logits = np.stack([np.random.default_rng(count).choice(kinds[:count], width) for count in range(1, 6)])
    logits[:, : width // 2 + 1] = np.nan
    order = np.argsort(-logits, kind="stable")
    np.testing.assert_array_equal(ops.argmax(logits, device=kind_of_device), order[:, 0])
    if width == 100:
        np.testing.assert_array_equal(ops.top_k(logits, 60, device=kind_of_device)[1], order[:, :60])


@pytest.mark.parametrize(("width", "k", "normalise"), [(6, 6, True), (130, 8, False)])
def test_top_k(kind_of_device, width, k, normalise):
    logits = normal(5, width) * 3 + 200
    weights, indices = ops.top_k(logits, k, normalise, device=kind_of_device)
    np.testing.assert_array_equal(indices, np.argsort(-logits)[:, :k])
    chosen = np.take_along_axis(softmax(logits), indices, 1)
    assert_close(weights, chosen / chosen.sum(1, keepdims=True) if normalise else chosen)


SHARES = np.array([0.05, 0.4, 0.1, 0.0, 0.25, 0.1, 0.06, 0.04])
SETTINGS = [
    ({}, SHARES),
    ({"temperature": 0.5}, SHARES**2),
    ({"temperature": 0.0}, SHARES == 0.4),
    ({"top_k": 2}, SHARES * (SHARES > 0.2)),
    ({"top_k": 3}, SHARES * (SHARES >= 0.1)),
    ({"top_k": 100}, SHARES),
    ({"top_p": 0.6}, SHARES * (SHARES > 0.2)),
    ({"top_p": 0.0}, SHARES == 0.4),
    ({"top_p": 0.5, "temperature": 0.5}, SHARES == 0.4),
    ({"top_k": 2, "top_p": 0.6}, SHARES == 0.4),
    ({"top_p": 0.6, "temperature": 0.0}, SHARES == 0.4),
]


@pytest.mark.parametrize(("settings", "weights"), SETTINGS, ids=[str(settings) for settings, _ in SETTINGS])
def test_draws_follow_the_distribution(kind_of_device, settings, weights):
    draws, shares = 24 if kind_of_device.startswith("sim") else 40_000, weights / weights.sum()
    with np.errstate(divide="ignore"):
        logits = np.tile(np.float32(np.log(SHARES)), (draws, 1))
    counts = np.bincount(ops.sample(logits, np.arange(draws), **settings, device=kind_of_device), minlength=8)
    assert (np.abs(counts - draws * shares) <= 4 * np.sqrt(draws * shares * (1 - shares))).all()


def test_a_draw_depends_only_on_its_seed_and_its_logits(kind_of_device):
    logits, seeds = normal(4, 300), np.arange(4) + 2**40
    together = ops.sample(logits, seeds, top_k=50, device=kind_of_device)
    assert together.tolist() == [ops.sample(row, int(seed), top_k=50) for row, seed in zip(logits, seeds)]
