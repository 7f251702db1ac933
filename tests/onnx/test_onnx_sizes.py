"""One plan for every batch and length, on a model of each kind. Bounds leave the tests few routes to compile."""

import numpy as np
import pytest
from onnx_graphs import VOCAB, assert_close, bert, bert_feeds, decoder, decoder_feeds, model_of, node, normal, reference

from treadle.graph.plan import Planner
from treadle.onnx import Session


@pytest.fixture
def planned(monkeypatch):
    """The plans that are made during the test."""
    plans, build = [], Planner.build

    def recording(*arguments):
        plans.append(build(*arguments))
        return plans[-1]

    monkeypatch.setattr(Planner, "build", recording)
    return plans


def test_an_encoder_plans_and_compiles_only_on_its_first_run(kind_of_device, planned, loaded):
    model = bert()
    session = Session(model, kind_of_device, bounds={"batch": (1, 2), "tokens": (1, 5)})
    for number, shape in enumerate([(1, 1), (1, 3), (2, 5)]):
        loaded.clear()
        assert_close(session.run(None, bert_feeds(*shape)), reference(model, bert_feeds(*shape)))
        assert len(planned) == 1 and not (number and loaded)
    assert "attention" in str(planned[0])


def test_a_decoder_plans_and_compiles_only_on_its_first_run(kind_of_device, planned, loaded):
    model, rng, past = decoder(), np.random.default_rng(0), None
    bounds = {"batch": (2, 2), "tokens": (1, 4), "past": (0, 8), "total": (1, 8)}
    session = Session(model, kind_of_device, bounds=bounds)
    for tokens in (4, 1):
        loaded.clear()
        feeds = decoder_feeds(rng.integers(0, VOCAB, (2, tokens)), past)
        assert_close(results := session.run(None, feeds), reference(model, feeds))
        assert len(planned) == 1 and not (past and loaded)
        past = results[1:]


def test_rows_of_any_width_are_joined_and_reduced_by_one_plan(kind_of_device, planned):
    rng, outputs = np.random.default_rng(0), "weights,mean"
    nodes = [
        node("Concat", "old,new", "x", axis=1),
        node("Softmax", "x", "weights"),
        node("ReduceMean", "x,last", "mean"),
    ]
    shapes = {"old": [3, "past"], "new": [3, "tokens"]}
    model = model_of(nodes, dict.fromkeys(shapes, normal(rng, 3, 1)), {"last": [1]}, outputs, shapes)
    session = Session(model, kind_of_device)
    for past, tokens in [(0, 1), (30, 7), (0, 64), (300, 1), (2000, 100)]:
        feeds = {"old": normal(rng, 3, past), "new": normal(rng, 3, tokens)}
        assert_close(session.run(None, feeds), reference(model, feeds))
    assert len(planned) == 1


def test_an_int4_decoder_errs_little_more_than_onnxruntime_at_accuracy_level_4(kind_of_device):
    feeds = decoder_feeds(np.random.default_rng(0).integers(0, VOCAB, (2, 4)))
    truth, theirs = (reference(decoder(level=level), feeds)[0] for level in (0, 4))
    session = Session(decoder(level=4), kind_of_device, shapes={name: x.shape for name, x in feeds.items()})
    ours = session.run(None, feeds)[0]
    assert np.linalg.norm(ours - truth) <= 1.5 * np.linalg.norm(theirs - truth)
