"""The scripts in benchmarks/, on tiny rows."""

import json
from collections import Counter

import pytest

from treadle.bench.models import Task
from treadle.bench.report import Cost, Row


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


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_wide_table_has_tiny_and_large_rows_of_every_op(on_gpu):
    import wide

    from treadle.manifest import read_manifest

    lines = wide.lines(on_gpu)
    counts = Counter(line.work.op for line in lines)
    assert set(counts) == set(read_manifest().entries) and min(counts.values()) >= 2
    assert len({line.name for line in lines}) == len(lines)


def test_the_wide_table_checks_and_then_sorts_by_gap(monkeypatch):
    import wide
    from table import OpCall

    from treadle.runtime import open_device
    from treadle.suite.judge import WrongResult

    work, cpu = OpCall("set_rows", {"m": 3, "s": 9, "k": 33}, "f32"), open_device("cpu")
    assert set(wide.prepare(work, cpu)().peers) == {"numpy f32", "torch f32"}
    monkeypatch.setattr(wide, "_placing", lambda device: lambda array: array * 2 if array.ndim > 1 else array)
    with pytest.raises(WrongResult):
        wide.prepare(work, cpu)
    rows = [Row("alone", 1), Row("ahead", 1, peers={"a": 2}), Row("behind", 3, peers={"a": 9, "b": 2}), Row("failed")]
    *listed, total = wide.report(rows).splitlines()[1:]
    assert [line.split()[0] for line in listed] == ["failed", "behind", "ahead", "alone"] and "1.50x" in listed[1]
    assert total == "4 rows: 1 behind by more than 10%, 1 failed"


def test_the_chart_is_that_of_the_tables():
    import chart

    page = "## A\n| Model | Work | Ours | llama.cpp | Ratio |\n|---|\n"
    page += "| m | decode | **5** | 2 | 2.50x |\n| | x | 3 | 3 | 1x |"
    assert chart.read_figures(page) == [("A", "m", "decode", "5", 2.5), ("A", "m", "x", "3", 1)]
    drawn = chart.draw(chart.read_figures((chart.DOCS / "performance.md").read_text()))
    assert (chart.DOCS / "speed.svg").read_text() == drawn, "run benchmarks/chart.py"


def test_the_sweep_row_wants_all_sixteen_built(monkeypatch, capsys):
    import overheads

    from treadle.cli import main

    def listing(script, *arguments, cold):
        with pytest.raises(SystemExit):
            main([*map(str, arguments), "--dry-run"])
        assert cold and "16 candidates for gfx942" in capsys.readouterr().out
        return "15 built, 1 failed"

    monkeypatch.setattr(overheads, "_printed", listing)
    with pytest.raises(overheads.WrongResult, match="15 built"):
        overheads.sweep_build()
