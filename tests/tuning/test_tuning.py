import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli
from oracle import F16, assert_close, normal, wide
from waiting import wait_for

import treadle
from treadle import InputError, ops

SMALL = "--m 16 --n 64 --k 64 --weight f32 --target host"
MANIFEST = """
version = 1
[ops.product]
source = "product.py"
arguments = { x = { shape = ["m", "k"] }, w = { shape = ["n", "k"], kind = "weight" } }
"""
#: `misbehave` runs while a kernel is traced, which happens only in a worker.
SOURCE = """
import ctypes, os, pathlib, time
import treadle
from treadle.lang import block_index, when
from treadle.motifs.matmul.cpu import CpuMatmul

HERE, body = pathlib.Path(__file__).parent, CpuMatmul.body

def misbehave(self):
    fused = type(self.activations).__name__ == "Input"
{}

if os.getpid() != {}:
    CpuMatmul.body = misbehave

@treadle.op
def product(x, w):
    return treadle.ops.matmul(x, w)
"""


def plant(behaviour):
    Path("manifest.toml").write_text(MANIFEST)
    Path("product.py").write_text(SOURCE.format(behaviour, os.getpid()))
    return f"tune product --manifest manifest.toml {SMALL}"


def table():
    with open("treadle-routes.csv") as file:
        return list(csv.DictReader(file))


def winners(path="treadle-routes.toml"):
    return tomli.loads(Path(path).read_text())["routes"]


def test_a_winner_serves_its_own_class_and_no_other(command):
    def route(**changes):
        return treadle.route("matmul", **{"m": 16, "n": 64, "k": 64, "weight": "f32"} | changes)

    assert route().family != "vector"
    assert command(f"tune matmul {SMALL} --route vector")[0] == 0
    assert Path("treadle-routes.png").read_bytes().startswith(b"\x89PNG")
    (winner,) = winners()
    assert route().family == route(m=9).family == "vector"
    assert winner["name"] in route().explain() and "treadle-routes.toml" in route().explain()
    others = [{"m": 17}, {"k": 128}, {"dtype": "f16"}, {"weight": "f16"}, {"target": "sm_90"}, {"route": "tiled"}]
    assert not any(route(**changes).tuned for changes in others)
    matmul, w = treadle.op(ops.matmul), treadle.quantize(normal(64, 64), "f32")
    assert matmul.plan(normal(16, 64), w).routes[0].tuned
    for m, dtype in (16, "f"), (17, "f"), (24, "f"), (31, "f"), (16, "e"):
        assert_close(matmul(x := normal(m, 64, dtype=dtype), w), wide(x) @ wide(w).T, 1e-5 if dtype == "f" else F16)

    assert command(f"tune matmul {SMALL} --m 1 --limit 1")[0] == 0
    assert len(winners()) == 2 and winner in winners()

    text = Path("treadle-routes.toml").read_text()
    Path("treadle-routes.toml").rename("kept.toml")
    assert "kept.toml" in command(f"route matmul {SMALL} --routes kept.toml")[1]
    Path("manifest.toml").write_text(
        'version = 1\nextends = "treadle"\n[ops.one]\nlike = "matmul"\nsource = "treadle.ops:matmul"\n'
        'build = [{ sizes = { m = 16, n = 64, k = 64 }, any = [], formats = ["f32"] }]'
    )
    assert command("build manifest.toml --filter ^one$ --target host --routes kept.toml --out bundle")[0] == 0
    assert any("vector" in path.name for path in Path("bundle").iterdir())

    Path("treadle-routes.toml").write_text(text.replace("slots = 1", "slots = 77"))
    assert route().family != "vector" and "no longer offered" in route().explain()
    Path("treadle-routes.toml").write_text(text.replace("version = 1", "version = 22"))
    with pytest.raises(InputError, match="version 22"):
        route()


def test_wrong_crashing_and_hanging_candidates_lose(command):
    line = plant("""
    if self.name == "vector":
        time.sleep(999) if fused else ctypes.string_at(0)
    with when(not fused or block_index() % 2 == 0):
        body(self)
""")
    status, printed = command(f"{line} --m 1 --n 4096 --timeout 6 --set family=vector,skinny --limit 4")
    rows = {row["kernel"]: row for row in table()}
    assert status == 0, printed
    assert "timed out" in rows["fused_vector"]["detail"] and "SIGSEGV" in rows["vector"]["detail"]
    assert (rows["fused_skinny"]["status"], rows["skinny"]["status"]) == ("wrong", "timed")
    assert winners()[0]["edge"] == "skinny"


def test_nothing_is_saved_when_nothing_passes(command):
    status, printed = command(plant("    pass") + " --limit 1")
    assert status == 1 and "1 wrong" in printed and not Path("treadle-routes.toml").exists()


def test_simulated_times_are_not_saved(command):
    status, printed = command("tune gemm_multi_abd --m 8 --n 16 --k 64 --layout crrr --device sim:sm_90 --limit 1")
    assert status == 0 and "1 verified" in printed and not Path("treadle-routes.toml").exists()


def test_work_in_place_runs_once_on_a_cold_cache(folder, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(folder / "cache"))
    total, ones = np.zeros((16, 24), "f"), np.ones((16, 1), "f")
    ops.gemm_multi_abd([ones], [np.ones((1, 24), "f")], [total], out=total)
    assert (total == 1).all()


def test_an_interrupted_sweep_resumes(command):
    # Once one candidate has been timed, the other waits until the sweep is interrupted.
    line = plant("""
    if (HERE / "measured").exists() and (HERE / "measured").read_text() != self.name:
        time.sleep(0 if (HERE / "resumed").exists() else 999)
    elif (HERE / self.name).exists():
        (HERE / "measured").write_text(self.name)
    (HERE / self.name).touch()
    body(self)
""")
    line, progress = f"{line} --set kernel=vector,tiled", Path("treadle-routes.progress")
    # A job in the background inherits SIGINT as ignored.
    script = "import signal as s, treadle.cli as c; s.signal(s.SIGINT, s.default_int_handler); c.main()"
    with subprocess.Popen([sys.executable, "-c", script, *line.split()]) as first:
        wait_for(lambda: progress.exists() and "timed" in progress.read_text())
        first.send_signal(signal.SIGINT)
    before = progress.read_text()
    progress.write_text(before + '\n{"version": 1, "outc')
    Path("resumed").touch()
    status, printed = command(line)
    assert status == 0 and "resuming: 1 are already done" in printed and not progress.exists()
    assert [row["microseconds"] in before for row in table()].count(True) == 1


def test_a_cluster_survives_a_killed_worker(command):
    distributed = pytest.importorskip("distributed")
    # The first trial to be traced kills the Dask worker that it runs under.
    line = plant("""
    try:
        (HERE / "killed").touch(exist_ok=False)
        import psutil
        worker = psutil.Process().parent().parent()
        assert str(worker.pid) in (HERE / "workers").read_text().split()
        worker.kill()
    except FileExistsError:
        body(self)
""")
    shape = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**shape) as cluster, distributed.Client(cluster) as client:
        before = set(client.run(os.getpid).values())
        Path("workers").write_text(" ".join(map(str, before)))
        status, printed = command(f"{line} --limit 3 --scheduler {cluster.scheduler_address}")
        assert len(before - set(client.run(os.getpid).values())) == 1
    assert status == 0, printed
    assert [row["status"] for row in table()] == ["timed"] * 3 and len(winners()) == 1


def test_problems_that_share_a_route_are_all_timed(command):
    Path("sweep.toml").write_text("version = 1\n[problem]\na_count = [2, 3]\nb_count = 1")
    status, printed = command("tune gemm_multi_abd --sweep sweep.toml --m 8 --n 16 --k 64 --target host --limit 1")
    assert status == 0, printed
    assert [(row["status"], row["asked"].split()[0]) for row in table()] == [("timed", f"a_count={n}") for n in (2, 3)]
    assert len(winners()) == 1
