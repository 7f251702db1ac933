"""A cache that is full or cannot be made does not stop a run. Permissions would not show it: root ignores them."""

import resource

from treadle.suite.process import call_forked
from treadle.targets import store
from treadle.tuning import workers
from treadle.tuning.trial import Outcome, Trial


def test_a_full_cache_gives_the_code_back_and_keeps_no_part_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))

    def keep():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        return len(store.keep("key", bytes(1 << 17)))

    assert call_forked(keep, 60).result == 1 << 17 and not any(tmp_path.iterdir())


def test_a_trial_runs_with_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(workers, "attempt", lambda trial: Outcome(trial.target, "built"))
    assert workers._isolated(Trial(None, "host", None, 60, True)) == Outcome("host", "built")
