"""The safetensors container: a JSON header of up to 100 MB, then the tensors' bytes.

The safetensors package hands out copies, and none of bf16 to NumPy, so the header is read here.
"""

from pathlib import Path
from typing import Annotated

import msgspec

from treadle.errors import InputError
from treadle.models.settings import convert, parse_json, read_json
from treadle.models.stored import DOWNLOAD_AGAIN, StoredTensor, by_name, locate, map_file

MAX_HEADER_BYTES = 100_000_000
INDEX_NAME = "model.safetensors.index.json"
SINGLE_NAME = "model.safetensors"

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _read_one(path: Path) -> list[StoredTensor]:
    mapping = map_file(path)
    base = 8 + int.from_bytes(mapping[:8], "little")
    if base > MAX_HEADER_BYTES:
        raise InputError(f"{path} is not a safetensors file: it claims a header of {base} bytes. {DOWNLOAD_AGAIN}")
    if base > len(mapping):
        raise InputError(f"{path} is cut short inside its header. {DOWNLOAD_AGAIN}")
    header = parse_json(mapping[8:base], path)
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in convert(header, dict[str, _Entry], path).items():
        if entry.dtype not in ("F32", "F16", "BF16"):
            raise InputError(f"{path}: tensor {name!r} has type {entry.dtype}. Use a model in F32, F16 or BF16.")
        start, end = entry.data_offsets
        tensor = locate(path, mapping, name, entry.dtype.lower(), entry.shape, base + start)
        if tensor.spans[0].size != end - start:
            raise InputError(f"{path}: tensor {name!r} has {end - start} bytes for {entry.shape}. {DOWNLOAD_AGAIN}")
        tensors.append(tensor)
    return tensors


def safetensors_shards(folder: Path) -> list[str]:
    """The files that hold a folder's weights. Others, such as a second copy under other names, are left alone."""
    index = folder / INDEX_NAME
    if (folder / SINGLE_NAME).exists() or not index.exists():
        return [SINGLE_NAME]
    names = sorted(set(read_json(index, _Index).weight_map.values()))
    for name in names:
        if Path(name).name != name:
            raise InputError(f"{index} names {name!r}, but shards must be in the same folder as their index.")
    return names


def read_safetensors(folder: Path) -> dict[str, StoredTensor]:
    """All of a folder's tensors, under the names that its files give them."""
    names = safetensors_shards(folder)
    if names == [SINGLE_NAME] and not (folder / SINGLE_NAME).exists():
        raise InputError(
            f"{folder} has no {SINGLE_NAME} or {INDEX_NAME}. "
            "Pickled weights (.bin, .pth) can run code, so convert those to safetensors first."
        )
    return by_name(folder, [tensor for name in names for tensor in _read_one(folder / name)])
