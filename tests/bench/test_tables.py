"""The scripts in benchmarks/, on tiny rows."""

import json
from pathlib import Path

import pytest

from treadle.bench.models import Task
from treadle.bench.report import Cost, Row


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


def test_the_gpu_table_runs_on_past_a_failing_row(tmp_path):
    import h100
    from table import Line, OpCall, fixed
    from workers import ModelTask, Setting

    lines = [
        Line("model", ModelTask("tiny", "Q4_K_M", Task(2, 1)), fixed(1e12), recorded={"peer": 5}),
        Line("bad", OpCall("matmul", {"n": 16, "k": 33}, "q4_0")),
        Line("good", OpCall("channel_add", {"m": 30}, None, "f16"), fixed(1e12)),
    ]
    (models := tmp_path / "models").mkdir()
    assert h100.run(lines, Setting("sim:sm_90", models, None, 600), False, tmp_path / "rows.json") == 1
    model, bad, good = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert (model["error"], model["met"], model["peers"]) == (None, False, {"peer": 5})
    assert "multiple of 32" in bad["error"]
    assert good["met"] and good["share"] > 0 and not list(models.iterdir())


def test_every_gpu_row_plans_and_follows_what_it_is_set_against():
    import h100
    from table import OpCall

    lines, seen = [*h100.model_lines(), *h100.op_lines(), *h100.sweep_lines()], {None}
    for line in (line for wave in h100.waves(lines, 15, 60e9) for part in wave for line in part):
        assert line.versus in seen and line.name not in seen
        seen.add(line.name)
        if isinstance(line.work, OpCall) and not line.name.startswith("sweep"):
            assert line.work.call().plan("sm_90").launches
    assert len(seen) == len(lines) + 1


def test_bars_follow_the_direction_of_their_unit():
    from table import rate_of_other, share_of, times_peer

    rate = Row("", 100, "tokens/s", {"a": 40, "b": 60}, 0.01, Cost(1e8, 0, "f32")).against({"read": 2e10})
    time = Row("", 10, "us", {"a": 40, "b": 60}, 1e-5, Cost(1e5, 0, "f32")).against({"read": 2e10})
    assert (times_peer(2)(rate, rate), times_peer(2)(time, time), times_peer(2, "c")(time, time)) == (120, 20, None)
    assert (share_of("read", 1)(rate, rate), share_of("read", 1)(time, time)) == pytest.approx((200, 5))
    assert rate_of_other(0.8, True)(time, Row("", 8, "us", cost=Cost(2e5, 0, "f32"))) == 5
