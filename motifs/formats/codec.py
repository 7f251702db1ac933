"""Between floats and a format's blocks, on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby

import numpy as np

from treadle.errors import InputError
from treadle.motifs.formats.description import Dense, Field, Format, Quantised
from treadle.motifs.formats.fitting import groups_of, inverse
from treadle.targets import usable_cores

#: Weights converted at a time, so that the temporaries stay in cache.
_BATCH = 1 << 18


@cache
def _runs(field: Field, block: int) -> list[tuple[np.ndarray, np.ndarray, int, int, int]]:
    """The field's bits in runs within one byte: (which values, their bytes, first bit, count, place in the value)."""
    runs: dict[tuple[int, int, int], list[tuple[int, int]]] = {}
    for index in range(block // field.every):
        for (byte, _), run in groupby(enumerate(field.locate(index)), lambda pair: (pair[1] // 8, pair[1] - pair[0])):
            (place, bit), *rest = run
            runs.setdefault((bit % 8, 1 + len(rest), place), []).append((index, byte))
    return [(np.array(pairs)[:, 0], np.array(pairs)[:, 1], *shape) for shape, pairs in runs.items()]


def _read(field: Field, block: int, raw: np.ndarray) -> np.ndarray:
    values = np.zeros((len(raw), block // field.every), np.uint32 if field.width > 16 else np.uint16)
    for indices, places, first, count, shift in _runs(field, block):
        values[:, indices] |= (raw[:, places] >> first & (1 << count) - 1).astype(values.dtype) << shift
    if field.kind == "signed":
        return ((values << 16 - field.width).view(np.int16) >> 16 - field.width).astype(np.float32)
    return (values.view(field.float_type.numpy) if field.float_type else values).astype(np.float32)


def _write(field: Field, block: int, raw: np.ndarray, values: np.ndarray) -> None:
    dtype = field.float_type
    numbers = values.astype(dtype.numpy).view(f"i{dtype.size}") if dtype else values.astype(np.int16)
    for indices, places, first, count, shift in _runs(field, block):
        raw[:, places] |= (numbers.take(indices, 1) >> shift & (1 << count) - 1).astype(np.uint8) << first


def _affine(format: Quantised, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Each group's scale and offset, shaped [blocks, groups, 1]."""
    fields: Mapping[str, np.ndarray] = {
        name: _read(field, format.block, raw).repeat(field.every // format.group, 1)[..., None]
        for name, field in format.fields.items()
    }
    return format.affine(fields)


def _in_batches(blocks: int, block: int, work: Callable[[slice], None]) -> None:
    step = max(_BATCH // block, 1)
    batches: Iterator[slice] = (slice(start, start + step) for start in range(0, blocks, step))
    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(work, batches))


def decode(format: Format, data: np.ndarray) -> np.ndarray:
    """Flat bytes to flat float32."""
    if isinstance(format, Dense):
        return data.view(format.dtype.numpy).astype(np.float32)
    assert isinstance(format, Quantised)
    raw = data.reshape(-1, format.size)
    floats = np.empty((len(raw), format.block // format.group, format.group), np.float32)

    @np.errstate(all="ignore")
    def work(batch: slice) -> None:
        codes = groups_of(_read(format.codes, format.block, raw[batch]), format.group)
        steps = np.array(format.codebook, np.float32)[codes.astype(np.intp)] if format.codebook else codes - format.zero
        scale, offset = _affine(format, raw[batch])
        floats[batch] = scale * steps if offset is None else scale * steps + offset

    _in_batches(len(raw), format.block, work)
    return floats.ravel()


def encode(format: Format, floats: np.ndarray) -> np.ndarray:
    """Contiguous floats of any type to flat bytes. Each weight gets the nearest code under the stored scales."""
    too_large = InputError(f"{format} cannot hold these weights: some are too large for it, infinite or NaN")
    if isinstance(format, Dense):
        with np.errstate(over="ignore"):
            narrowed = floats.astype(format.dtype.numpy)
        if format.size < floats.itemsize and (np.isinf(narrowed) & np.isfinite(floats)).any():
            raise too_large
        return narrowed.ravel().view(np.uint8)
    assert isinstance(format, Quantised)
    if (fit := format.fit) is None:
        raise InputError(f"{format} can be read but not made: its description has no `fit`")
    source = floats.reshape(-1, format.block)
    raw = np.zeros((len(source), format.size), np.uint8)

    @np.errstate(all="ignore")
    def work(batch: slice) -> None:
        blocks = source[batch].astype(np.float32)
        for name, values in fit(blocks).items():
            _write(format.fields[name], format.block, raw[batch], values)
        scale, offset = _affine(format, raw[batch])
        groups = groups_of(blocks, format.group)
        steps = (groups if offset is None else groups - offset) * inverse(scale)
        if not (np.isfinite(steps).all() and np.isfinite(scale).all()):
            raise too_large
        _write(format.codes, format.block, raw[batch], _nearest_codes(format, steps).reshape(blocks.shape))

    _in_batches(len(source), format.block, work)
    return raw.ravel()


def _nearest_codes(format: Quantised, steps: np.ndarray) -> np.ndarray:
    if format.codebook:
        levels, codes = np.unique(format.codebook, return_index=True)
        return codes[np.searchsorted((levels[1:] + levels[:-1]) / 2, steps)]
    low = -format.byte_zero
    return np.clip(np.rint(steps), low, low + (1 << format.codes.width) - 1) + format.zero
