"""Running a small kernel on arrays, and comparing a record with its meaning."""

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import lang
from treadle.lang import BoxMap, DType, Instruction, Pointer
from treadle.runtime.device import Device, Step

Check = Callable[[Device, np.random.Generator], None]
WAVES = 4


def launch(
    device: Device, body: Callable[[], None], threads: int = 1, blocks: int = 1, **given: np.ndarray | BoxMap
) -> None:
    """Runs `body` with each array as the pointer of its name, and copies the arrays back.

    A map has its array in place of the address.
    """

    def kernel() -> None:
        lang.await_predecessor()
        body()

    (function,) = device.load([lang.trace("record_case", kernel, device.target, threads)])
    arrays = {name: value.address if isinstance(value, BoxMap) else value for name, value in given.items()}
    buffers = {name: device.upload(array) for name, array in arrays.items()}
    words = {name: buffer.address for name, buffer in buffers.items()}
    for name, value in given.items():
        if isinstance(value, BoxMap):
            words.update(zip(BoxMap.names(name), value._replace(address=words[name])))
    device.program([Step(function, blocks, [(None, words[name]) for name in function.parameters])]).run([])
    for name, array in arrays.items():
        device.read(buffers[name].address, array)


def random_values(random: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    if dtype.is_float:  # Sums of products of these are exact in any order.
        return (random.integers(-64, 65, shape) / 8).astype(dtype.numpy)
    return random.integers(0, 256, (*shape[:-1], shape[-1] * dtype.size), np.uint8).view(dtype.numpy)


def own(name: str, dtype: DType, lanes: int) -> Pointer:
    """This thread's vector in an array."""
    return lang.pointer(name, dtype) + (lang.block_index() * lang.block_threads() + lang.thread_index()) * lanes


def check_meaning(
    record: Instruction, device: Device, random: np.random.Generator, limit: Any = None, tolerance: float = 0
) -> None:
    """`limit` brings the last operand into the range that the record is defined on."""
    assert record.result is not None
    wave, (dtype, lanes) = device.target.wave, record.result
    operands = [random_values(random, kind, (2 * WAVES, wave, count)) for kind, count in record.operands]
    if limit:
        operands[-1] = limit(operands[-1])
    machine = [None] * record.effects
    expected = np.array([record.meaning(*machine, *of_wave) for of_wave in zip(*operands)])
    found = np.zeros((2 * WAVES, wave, lanes), dtype.numpy)

    def body() -> None:
        values = [own(f"in{place}", *kind).load(kind[1]) for place, kind in enumerate(record.operands)]
        own("out", dtype, lanes).store(lang.run(record, *values))

    threads = WAVES * wave if device.target.is_gpu else 1
    inputs = {f"in{place}": operand for place, operand in enumerate(operands)}
    launch(device, body, threads, 2 * WAVES * wave // threads, out=found, **inputs)
    np.testing.assert_allclose(found.astype(np.float64), expected.astype(np.float64), rtol=tolerance)


def for_each(check: Check, words: str) -> dict[str, Check]:
    return dict.fromkeys(words.split(), check)
