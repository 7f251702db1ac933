"""Finding a Hugging Face model in the local cache, or downloading the files that it needs."""

import glob
import re
from pathlib import Path

from treadle.errors import InputError
from treadle.models.gguf_file import gguf_shards
from treadle.models.safetensors_file import INDEX_NAME, safetensors_shards
from treadle.models.transformers_config import read_config

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?:/((?:\w[^/]*/)*[^/]+\.gguf))?")
_NEEDED = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_OPTIONAL = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja", INDEX_NAME]


def _cached_snapshot(repository: str) -> Path | None:
    """Follow the cache's documented layout: the hub's own look-up takes 140 ms to import."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
    reference = root / "refs" / "main"
    return root / "snapshots" / reference.read_text().strip() if reference.is_file() else None


def _download(repository: str, names: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[*map(glob.escape, names)]))
    except Exception as error:  # the hub lets its HTTP client's errors through, and the client varies by version
        reason = " ".join(str(error).split())[:240]
        raise InputError(f"{repository} is not a path here, and could not be downloaded: {reason}") from error


def _holds(snapshot: Path, names: list[str]) -> bool:
    return all((snapshot / name).is_file() for name in names)


def fetch(name: str) -> Path:
    """The local path of OWNER/MODEL, or of OWNER/MODEL/FILE.gguf. A complete copy in the cache is used as it is."""
    match = _NAME.fullmatch(name)
    if match is None or (match[2] and Path(name).parent.is_dir()):
        raise InputError(
            f"{name} does not exist. Give a GGUF file, a safetensors folder, "
            "or a Hugging Face name: OWNER/MODEL or OWNER/MODEL/FILE.gguf."
        )
    repository, file = match.groups()
    snapshot = _cached_snapshot(repository)
    if file:
        if snapshot is None or not _holds(snapshot, gguf_shards(file)):
            snapshot = _download(repository, gguf_shards(file))
        if not _holds(snapshot, [file]):
            raise InputError(f"{repository} has no file {file!r}. Check its list of files.")
        return snapshot / file
    if snapshot is not None and _holds(snapshot, _NEEDED + safetensors_shards(snapshot)):
        return snapshot
    snapshot = _download(repository, _NEEDED + _OPTIONAL)
    if not _holds(snapshot, ["config.json"]):
        raise InputError(f"{repository} has no config.json. If it holds GGUF files, name one: {repository}/FILE.gguf.")
    read_config(snapshot)  # a model that cannot run is refused before its weights are downloaded
    return _download(repository, safetensors_shards(snapshot), revision=snapshot.name)
