"""The files beside a sweep's routes."""

import pytest

from treadle.errors import InputError
from treadle.tuning.candidates import Candidate
from treadle.tuning.results import Files, ranked
from treadle.tuning.trial import Outcome


@pytest.mark.parametrize("name", ["best.csv", "best.png"])
def test_only_a_sweeps_own_files_are_replaced(tmp_path, name):
    files = Files.beside(tmp_path / "best.toml", [])
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name}, which no sweep wrote"):
        Files.beside(files.routes, [])
    files.write_table([], {})
    assert Files.beside(files.routes, []) == files


def test_a_shared_route_goes_to_the_best_mean_among_those_that_always_passed():
    times = {"first": (1, 900), "last": (9, 100), "even": (2, 200), "once wrong": (0.1, None)}
    candidates, outcomes = [], {}
    for edge, pair in times.items():
        for problem, time in zip(("small", "large"), pair):
            candidates.append(Candidate(name := f"{problem} {edge}", None, problem, "shared", "", edge, {}, ""))
            outcomes[name] = Outcome(name, "timed" if time else "wrong", time)
    (ranking,) = ranked(candidates, outcomes).values()
    assert [round(time) for time, _ in ranking] == [20, 30, 30]
    assert (ranking[0][1].edge, ranking[0][1].route_key) == ("even", "shared")
