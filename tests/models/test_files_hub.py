"""Hugging Face names, against a stand-in for the hub that copies from a folder into a cache of the same layout."""

import fnmatch
import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import tiny

from treadle.errors import InputError
from treadle.models.checkpoint import open_checkpoint


class Hub:
    def __init__(self, root):
        self.remote, self.cache, self.calls = root / "remote", root / "cache", 0
        self.snapshot = self.cache / "models--owner--model" / "snapshots" / "0123abc"
        self.remote.mkdir()

    def download(self, repository, revision, allow_patterns):
        self.calls += 1
        if repository != "owner/model":
            raise OSError("404 Client Error.\n\nRepository Not Found")
        self.snapshot.mkdir(parents=True, exist_ok=True)
        (self.snapshot.parents[1] / "refs").mkdir(exist_ok=True)
        (self.snapshot.parents[1] / "refs" / "main").write_text(self.snapshot.name)
        for file in self.remote.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, self.snapshot)
        return str(self.snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    return hub


def publish(hub):
    tiny.write_folder(tiny.make_model(), hub.remote, max_shard_size="500KB")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (hub.remote / name).write_text("{}")
    needed = sorted(os.listdir(hub.remote))
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (hub.remote / name).touch()
    return needed


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    needed = publish(hub)
    open_checkpoint("owner/model")
    assert sorted(os.listdir(hub.snapshot)) == needed
    calls = hub.calls
    assert open_checkpoint("owner/model").path == hub.snapshot
    assert hub.calls == calls


def test_an_interrupted_download_is_finished(hub):
    needed = publish(hub)
    open_checkpoint("owner/model")
    next(hub.snapshot.glob("model-00002-*")).unlink()
    open_checkpoint("owner/model")
    assert sorted(os.listdir(hub.snapshot)) == needed


def test_a_cached_name_opens_without_slow_imports(hub):
    publish(hub)
    open_checkpoint("owner/model")
    script = (
        "import sys; from treadle.models.checkpoint import open_checkpoint; "
        "open_checkpoint('owner/model'); print(*sys.modules)"
    )
    environment = os.environ | {"HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": "1"}
    modules = set(subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split())
    assert not modules & {"huggingface_hub.file_download", "huggingface_hub.utils", "gguf", "tokenizers", "jinja2"}


def test_a_model_that_cannot_run_is_refused_before_its_weights_come(hub):
    publish(hub)
    (hub.remote / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(InputError, match="'bert'"):
        open_checkpoint("owner/model")
    assert not list(hub.snapshot.glob("*.safetensors"))


def test_a_gguf_file_comes_with_its_other_shards(hub):
    first = tiny.write_gguf(tiny.make_model(), hub.remote / "model.gguf", split_tensors=12)
    (hub.remote / "other.gguf").touch()
    for _ in range(2):
        assert "output.weight" in open_checkpoint(f"owner/model/{first.name}").tensors
    assert (len(os.listdir(hub.snapshot)), hub.calls) == (2, 1)


@pytest.mark.parametrize(
    ("name", "message", "calls"),
    [
        ("owner/absent", "not a path here, and could not be downloaded: 404 Client Error. Repository Not Found", 1),
        ("owner/model", "name one: owner/model/FILE.gguf", 1),
        ("owner/model/absent.gguf", "no file 'absent.gguf'", 1),
        ("models/absent.gguf", "does not exist", 0),
        ("./owner/model", "does not exist", 0),
        ("absent", "does not exist", 0),
    ],
)
def test_wrong_names(hub, name, message, calls):
    with pytest.raises(InputError, match=message):
        open_checkpoint(name)
    assert hub.calls == calls
