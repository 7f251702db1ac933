"""Parameters, pointers and shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from treadle.lang.control import otherwise, when
from treadle.lang.ir import Access
from treadle.lang.tracing import current, target
from treadle.lang.types import DType, boolean, global_address, i32, i64, map_address, shared_address, u8
from treadle.lang.value import Index, Number, Value, as_value, choose, emit


@dataclass(frozen=True, eq=False)
class Pointer:
    """A typed address. `p + i` moves by elements; `p[i]` and `p[i] = x` load and store.

    A vector access must be aligned to its own size, up to `alignment` bytes.
    """

    address: Value
    dtype: DType
    alignment: int = 16
    sharing: str = "plain"

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, int):
            if not elements:
                return self
            size = as_value(elements * self.dtype.size)
        else:
            size = elements.to(i32 if self.address.dtype is shared_address else i64) * self.dtype.size
        return replace(self, address=emit("offset", (self.address.dtype, 1), self.address, size))

    def __sub__(self, elements: Index) -> Pointer:
        return self + -elements

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Number) -> None:
        (self + index).store(value)

    def cast(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)

    def aligned(self, alignment: int) -> Pointer:
        return replace(self, alignment=alignment)

    def constant(self) -> Pointer:
        """Promises that nothing writes here during this launch or the one before it, so loads may move freely."""
        return replace(self, sharing="constant")

    def hint(self) -> Pointer:
        """Loads may come before the wait for the previous launch, and may then be stale. Use them only to prefetch."""
        return replace(self, sharing="hint")

    def store_past_cache(self, number: Number) -> None:
        """On a CPU, for a long run that nothing will read soon: its lines are written without first being fetched."""
        value = as_value(number, self.dtype)
        if self.dtype.size * value.lanes % 16:
            return self.store(value)
        with when(self.address.view(i64) % 16 == 0):
            replace(self, alignment=16, sharing="streaming").store(value)
        with otherwise():
            self.store(value)

    def synchronised(self) -> Pointer:
        """Loads acquire and stores release, for memory that other blocks use at the same time."""
        return replace(self, sharing="shared")

    def load(self, lanes: int = 1) -> Value:
        if self.dtype is boolean:
            return self.cast(u8).load(lanes) != 0
        return emit("load", (self.dtype, lanes), self.address, detail=self._access(lanes))

    def store(self, number: Number) -> None:
        """Stores every lane, converted to the pointer's type."""
        value = as_value(number, self.dtype).to(self.dtype)
        emit(
            "store",
            None,
            self.address,
            value.to(u8) if self.dtype is boolean else value,
            detail=self._access(value.lanes),
        )

    def prefetch(self, for_later: bool = False) -> None:
        """Asks for the cache line. The address need not be valid. `for_later` keeps it out of a CPU's first cache."""
        emit("prefetch", None, self.address, detail="later" if for_later else None)

    def atomic_add(self, amount: Number) -> Value:
        return self._atomic("add", amount)

    def atomic_swap(self, value: Number) -> Value:
        return self._atomic("swap", value)

    def compare_and_swap(self, expected: Number, value: Number) -> Value:
        """Stores `value` if the memory holds `expected`. Like the other atomics, it returns what was there."""
        return self._atomic("compare", value, expected)

    def _atomic(self, kind: str, *numbers: Number) -> Value:
        values = [as_value(number, self.dtype).to(self.dtype) for number in numbers]
        if self.address.dtype is shared_address and kind == "add" and not target().is_gpu:  # A worker's own scratch.
            before = self.load()
            self.store(before + values[0])
            return before
        return emit("atomic", (self.dtype, 1), self.address, *values, detail=kind)

    def _access(self, lanes: int) -> Access:
        size = self.dtype.size * lanes
        return Access(min(size & -size, self.alignment), self.sharing)


def choose_pointer(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
    return replace(if_true, address=choose(condition, if_true.address, if_false.address))


def _parameter(name: str, dtype: DType) -> Value:
    recording = current()
    parameters = recording.stand_ins if name in recording.stand_ins else recording.kernel.parameters
    if name not in parameters:
        parameters[name] = Value(dtype, 1, next(recording.numbers))
    value = parameters[name]
    assert isinstance(value, Value)
    return value


def parameter(name: str) -> Value:
    """The 64-bit integer that the launch passes under this name."""
    return _parameter(name, i64)


def pointer(name: str, dtype: DType, alignment: int = 16) -> Pointer:
    """The address that the launch passes under this name."""
    return Pointer(_parameter(name, global_address), dtype, alignment)


def box_map(name: str) -> Value:
    """The map that the launch passes under this name, as the words of a `BoxMap`."""
    return _parameter(name, map_address)


def shared(dtype: DType, elements: int, alignment: int = 64) -> Pointer:
    """Uninitialised memory for the threads of one block. On a CPU it is the worker's scratch."""
    recording = current()
    start = recording.shared_in_use + -recording.shared_in_use % alignment
    size = elements * dtype.size
    recording.shared_in_use = start + size
    recording.kernel.shared_bytes = max(recording.kernel.shared_bytes, start + size)
    return Pointer(emit("shared", (shared_address, 1), detail=(start, size)), dtype)


def lasting_shared(dtype: DType, elements: int) -> Pointer:
    """Shared memory that is never handed out again, even if it is taken inside `borrowed_shared`.

    Signals need it: the hardware keeps their state aside, and may write it back over whatever has replaced them.
    """
    memory = Pointer(emit("shared", (shared_address, 1), detail=(0, elements * dtype.size)), dtype)
    current().lasting.append(current().blocks[-1].statements[-1])
    return memory


@contextmanager
def borrowed_shared() -> Iterator[None]:
    """Shared memory taken inside is handed out again afterwards. Put a barrier between the two uses."""
    recording = current()
    before = recording.shared_in_use
    yield
    recording.shared_in_use = before


@contextmanager
def as_if_launched(block: Value, parameters: Mapping[str, Value]) -> Iterator[None]:
    """Runs a kernel's body inside another's, with this block index, these parameters and its own shared memory."""
    recording = current()
    outer, recording.stand_ins = recording.stand_ins, {**parameters, "block": block}
    with borrowed_shared():
        yield
    recording.stand_ins = outer


def call(function: Value, *arguments: Index) -> Value:
    """Calls native code at an address, with 64-bit integer arguments. CPU only."""
    return emit("call", (i64, 1), function, *(as_value(argument, i64).to(i64) for argument in arguments))


def pointer_at(address: Value, dtype: DType) -> Pointer:
    """The pointer whose address is held in an integer."""
    return Pointer(address.view(global_address), dtype)
