"""The GGUF container: a header of metadata and tensor positions, then the tensors' bytes.

Versions 2 and 3 are read, little-endian, with up to 65,536 keys, 65,536 tensors of up to four axes,
and 2^22 items in all the arrays together. Arrays of arrays are refused.
The gguf package's reader makes a NumPy view of every string, which takes seconds on a real vocabulary.
"""

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import InputError
from treadle.models.stored import BLOCKS, DOWNLOAD_AGAIN, StoredTensor, by_name, locate, map_file

MAX_ENTRIES = 2**16
MAX_ITEMS = 2**22
MAX_STRING_BYTES = 2**26
MAX_AXES = 4

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_FORMATS = {block.number: format for format, block in BLOCKS.items()}
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class GgufFile(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class _Header:
    """A cursor over one file. Reading past the end raises struct.error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.mapping = map_file(path)
        self.position = 0
        self.items_left = MAX_ITEMS

    def damaged(self, fault: str) -> InputError:
        return InputError(f"{self.path} is damaged: {fault}. {DOWNLOAD_AGAIN}")

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self.mapping, self.position)
        self.position += struct.calcsize("<" + layout)
        return values

    def count(self, code: str, what: str, limit: int) -> int:
        (count,) = self.unpack(code)
        if count > limit:
            raise self.damaged(f"it claims {count} {what}, and the limit is {limit}")
        return count

    def strings(self, count: int) -> list[str]:
        # This loop runs some 400,000 times for a large vocabulary, so it uses only local names.
        mapping, end, length_at, found = self.mapping, self.position, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            (length,) = length_at(mapping, end)
            if length > MAX_STRING_BYTES:
                raise self.damaged(f"it claims a string of {length} bytes, and the limit is {MAX_STRING_BYTES}")
            start = end + 8
            end = start + length
            found.append(mapping[start:end].decode(errors="replace"))
        if end > len(mapping):
            raise struct.error
        self.position = end
        return found

    def values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind not in _SCALARS:
            raise self.damaged(f"key {key[:80]!r} holds values of type {kind}")
        return list(self.unpack(f"{count}{_SCALARS[kind]}"))

    def entry(self) -> tuple[str, Any]:
        (key,), (kind,) = self.strings(1), self.unpack("I")
        if kind != _ARRAY:
            return key, self.values(key, kind, 1)[0]
        (kind,), count = self.unpack("I"), self.count("Q", "array items", self.items_left)
        self.items_left -= count
        return key, self.values(key, kind, count)

    def tensor(self) -> tuple[str, str, tuple[int, ...], int]:
        (name,) = self.strings(1)
        if len(name) > 256:
            raise self.damaged(f"a tensor's name has {len(name)} characters")
        *sizes, number, offset = self.unpack(f"{self.count('I', 'axes', MAX_AXES)}QIQ")
        if number not in _FORMATS:
            raise InputError(f"{self.path}: tensor {name!r} has unknown ggml type {number}. Use another quantisation.")
        return name, _FORMATS[number], tuple(reversed(sizes)), offset

    def read(self) -> GgufFile:
        if self.mapping[:4] != b"GGUF":
            raise InputError(f"{self.path} is not a GGUF file. Give a GGUF file, or a folder of safetensors.")
        _, version = self.unpack("4sI")
        if version not in (2, 3):
            raise InputError(f"{self.path} has GGUF version {version}. Use a little-endian file of version 2 or 3.")
        tensor_count, key_count = self.count("Q", "tensors", MAX_ENTRIES), self.count("Q", "keys", MAX_ENTRIES)
        metadata = dict(self.entry() for _ in range(key_count))
        if len(metadata) != key_count:
            raise self.damaged("a key appears twice")
        described = [self.tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self.damaged("general.alignment is not a power of two")
        base = self.position + -self.position % alignment
        tensors = []
        for name, format, shape, offset in described:
            if offset % alignment:
                raise self.damaged(f"tensor {name!r} is not aligned to {alignment} bytes")
            tensors.append(locate(self.path, self.mapping, name, format, shape, base + offset))
        return GgufFile(self.path, metadata, by_name(self.path, tensors))


def _read_one(path: Path) -> GgufFile:
    try:
        return _Header(path).read()
    except struct.error:
        raise InputError(f"{path} is cut short inside its header. {DOWNLOAD_AGAIN}") from None


def gguf_shards(name: str) -> list[str]:
    """The names of all the files in the set that `name` belongs to, in order."""
    match = _SHARD_NAME.fullmatch(name)
    if match is None or int(match[2]) == 0:
        return [name]
    return [f"{match[1]}-{number + 1:05}-of-{match[2]}.gguf" for number in range(int(match[2]))]


def read_gguf(path: Path) -> GgufFile:
    """Read a file, or the whole of a split set given any one of its shards.

    Links are not resolved: in a cache, the link has the shard's name and the file it points to has a hash.
    """
    shards = [_read_one(path.with_name(name)) for name in gguf_shards(path.name)]
    for number, shard in enumerate(shards):
        if (shard.metadata.get("split.no", 0), shard.metadata.get("split.count") or 1) != (number, len(shards)):
            raise InputError(
                f"{shard.path} is one shard of a split model, and its name does not give its place. "
                "Keep all the shards together, under their names: NAME-00001-of-0000N.gguf and so on."
            )
    first = shards[0]
    tensors = by_name(path, [tensor for shard in shards for tensor in shard.tensors.values()])
    if first.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise InputError(
            f"the shards of {path} do not hold the tensors that the first one counts. Download them again."
        )
    return first._replace(tensors=tensors)
