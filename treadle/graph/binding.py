"""A plan at one set of sizes on one device: everything that a warm call does not have to work out again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph.nodes import Aliasing, check_indices
from treadle.graph.plan import Place, Plan
from treadle.graph.signature import Layout, Listed
from treadle.graph.views import overlaps_itself
from treadle.runtime import Array, Buffer, Device, Program, Step, open_device
from treadle.runtime.libraries import NUMPY, OWN, Library, host_view, library_of

_MOST_BLOCKS = 2**31 - 1


def library_for(array: Any) -> Library:
    library = library_of(type(array))
    assert library is not None
    return library


class Binding:
    """A call's addresses are, in order: arguments, arrays closed over, outputs, weights, and scratch."""

    def __init__(
        self, plan: Plan, numbers: Sequence[int], device: Device, arrays: Sequence[Any], layouts: Sequence[Layout]
    ) -> None:
        self.plan, self.device = plan, device
        self.sizes = sizes = plan.evaluate(*numbers)
        self.outputs = [(tuple(sizes[extent] for extent in shape), dtype) for shape, dtype in plan.outputs]
        self._strides = {place: [sizes[stride] for stride in strides] for place, strides in plan.strides.items()}
        bins = [-(-max(map(sizes.__getitem__, members)) // 1024) * 1024 for members in plan.bins]
        *self._offsets, self.scratch = accumulate(bins, initial=0)
        needed = self.scratch + sum(math.prod(shape) * dtype.size for shape, dtype in self.outputs)
        blocks = {number: count for number, launch in enumerate(plan.launches) if (count := sizes[launch.blocks])}
        if needed > device.memory_bytes or max(blocks.values(), default=0) > _MOST_BLOCKS:
            shapes = " and ".join(str(list(shape)) for shape, _ in self.outputs)
            raise InputError(f"results of shape {shapes} need {needed:,} bytes, which is too large for {device}")

        self.loose = [array for array in plan.captured if not (isinstance(array, Array) and array.device is device)]
        self._arguments, self._kept = len(arrays), list[Any]()
        self.weights = [entry for entry in plan.prepared if any(type(resident) is int for resident in entry[1])]
        self._describe([*arrays, *self.loose], list(layouts))
        self.checks = [check for check in plan.checks if layouts[check.argument].home == "cpu"]
        self.check(arrays)

        self.program = device.program(list(self._steps(blocks))) if blocks else None

    def _steps(self, blocks: dict[int, int]) -> Iterator[Step]:
        """`blocks` has the launches that run, by their places in the plan."""
        functions, start_of, sizes = self.plan.functions(self.device), cache(self._start), self.sizes
        for number, count in blocks.items():
            named, arguments = self.plan.launches[number].arguments, []
            for name in functions[number].parameters:
                place, size = named[name]
                slot, start = start_of(place)
                arguments.append((slot, start + sizes[size]))
            yield Step(functions[number], count, arguments)

    def _describe(self, arrays: list[Any], layouts: list[Layout]) -> None:
        for array in self.loose:
            library = library_for(array)
            layouts.append(Layout(*library.explain(library.look(array, [])[1]), True))
            if layouts[-1].home not in ("cpu", self.device.home):
                raise InputError(f"the function closes over an array on {layouts[-1].home}, but runs on {self.device}")
        self.forms = layouts[self._arguments :]
        #: Host arrays that go to the device and, if they are written, come back.
        self.moved = [slot for slot, layout in enumerate(layouts) if layout.home == "cpu" and not self.device.is_host]
        self.written = [slot for place in self.plan.written if (slot := self._slot(place)) is not None]
        for slot in self.written:
            if overlaps_itself(layouts[slot].shape, layouts[slot].strides):
                raise InputError(
                    f"an array that is written overlaps itself: its strides are {list(layouts[slot].strides)}"
                )
        self._libraries, self._last_apart = list(map(library_for, arrays)), list[int]()
        self.layouts, self.spans = layouts, [layout.span for layout in layouts]
        here = [slot for slot in range(self._arguments) if slot not in self.moved and type(arrays[slot]) is not Listed]
        #: The argument whose library makes the results, and whose stream they are computed on.
        moved = [slot for slot in self.moved if slot < self._arguments and type(arrays[slot]) is not Listed]
        self.like = next(iter(here + moved), None)
        self.library = NUMPY if self.like is None else library_for(arrays[self.like])
        self.round_trip = not self.device.is_host and not here

    def _slot(self, place: Place) -> int | None:
        if place.kind == "argument":
            return place.number
        array = self.plan.captured[place.number]
        return next((self._arguments + slot for slot, loose in enumerate(self.loose) if loose is array), None)

    def _start(self, place: Place | None) -> tuple[int | None, int]:
        """A slot and an offset from its address; or None and an address that never changes."""
        outputs = self._arguments + len(self.loose)
        weights = outputs + len(self.outputs)
        match place:
            case None:
                return None, 0
            case ("argument" | "captured", _) if (slot := self._slot(place)) is not None:
                return slot, 0
            case ("output", index):
                return outputs + index, 0
            case ("scratch", index):
                return weights + len(self.weights), self._offsets[index]
            case ("prepared", index) if self.plan.prepared[index] in self.weights:
                return weights + self.weights.index(self.plan.prepared[index]), 0
        return None, self._fixed_address(place)

    def _fixed_address(self, place: Place) -> int:
        plan, device = self.plan, self.device
        if place.kind == "fault":
            return device.fault_address
        if place.kind == "prepared":
            preparation, residents = plan.prepared[place.number]
            buffer: Buffer = preparation(device, *residents)
        elif place.kind == "captured":
            buffer = plan.captured[place.number].buffer
        else:
            if device not in plan.uploaded:
                plan.uploaded[device] = [device.upload(constant) for constant in plan.constants]
                device.synchronize()
            buffer = plan.uploaded[device][place.number]
        self._kept.append(buffer)
        return buffer.address

    def check(self, arrays: Sequence[Any]) -> None:
        for slot in self.written:
            array = arrays[slot] if slot < self._arguments else self.loose[slot - self._arguments]
            if type(array) is Listed or not self._libraries[slot].is_writable(array):
                raise InputError("an array that is written in place is read-only")
        for name, argument, low, limit, distinct in self.checks:
            check_indices(name, host_view(arrays[argument]), low, self.sizes[limit], distinct)

    def aliasing(self, addresses: list[int]) -> Aliasing:
        """How the arrays that are written share memory with the others."""
        if addresses == self._last_apart:  # A model's caches make thousands of pairs.
            return ()
        twins: dict[int, int] = {}
        for slot in self.written:
            start, end = addresses[slot] + self.spans[slot][0], addresses[slot] + self.spans[slot][1]
            for other, (low, high) in enumerate(self.spans):
                if start - high < addresses[other] < end - low and other != slot:
                    alike = addresses[slot] == addresses[other] and self.layouts[slot] == self.layouts[other]
                    if not alike or max(slot, other) >= self._arguments:
                        return None
                    twins[slot] = twins[other] = min(twins.get(slot, slot), other)
        if not twins:
            self._last_apart = addresses.copy()
            return ()
        return tuple((slot, first) for slot, first in twins.items() if slot != first)

    def add_captured(self, arrays: list[Any], addresses: list[int], kept: list[Any]) -> None:
        for array, expected in zip(self.loose, self.forms):
            library = library_for(array)
            address, form = library.look(array, kept)
            if library.explain(form) != expected[:4]:
                raise InputError("an array that the function closes over has changed its shape, type or device")
            arrays.append(array)
            addresses.append(address)

    def run(
        self, arrays: list[Any], addresses: list[int], residents: list[Any], kept: list[Any], now: bool = True
    ) -> Any:
        """Completes `addresses`, and unless told not to, runs. `kept` collects what must stay alive meanwhile."""
        device, library = self.device, self.library
        like = None if self.like is None else arrays[self.like]
        maker = OWN if self.round_trip else library
        stream = 0 if device.is_host else maker.stream(like)
        for slot in self.moved:
            kept.append(device.upload(host_view(arrays[slot]), stream))
            addresses[slot] = kept[-1].address
        made: list[Any] = []
        for shape, dtype in self.outputs:
            array, address = maker.empty(like, shape, dtype, device)
            if self._strides and len(made) in self._strides:
                array = maker.with_strides(array, shape, self._strides[len(made)])
            made.append(array)
            addresses.append(address)
        if self.program is not None:
            for preparation, sources in self.weights:
                addresses.append(preparation(device, *[residents[s] if type(s) is int else s for s in sources]).address)
            if self._offsets:  # A launch needs an address even for an intermediate that is empty at these sizes.
                scratch, address = maker.scratch(like, self.scratch or 1, device, stream)
                kept.append(scratch)
                addresses.append(address)
            if now:
                self.program.run(addresses, stream)
        if self.moved:
            made = self._bring_back(arrays, addresses, made, like, stream)
        returns = self.plan.returns
        if returns == ("output", 0):
            return library.finish(like, made[0])
        if type(returns) is Place and returns.kind == "argument":
            return arrays[returns.number]
        return self._result(returns, arrays, [library.finish(like, array) for array in made])

    def _bring_back(
        self, arrays: list[Any], addresses: list[int], made: list[Any], like: Any, stream: int
    ) -> list[Any]:
        for slot in self.written:
            if slot in self.moved:
                view = host_view(arrays[slot])
                copy = np.empty(view.shape, view.dtype)
                self.device.read(addresses[slot], copy, stream)
                view[...] = copy
        if not self.round_trip:
            return made
        from_host = [self.library.empty(like, array.shape, array.dtype, open_device("cpu"))[0] for array in made]
        for array, copy in zip(made, from_host):
            self.device.read(array.buffer.address, host_view(copy), stream)
        return from_host

    def _result(self, returns: Any, arrays: list[Any], made: list[Any]) -> Any:
        if isinstance(returns, Place):
            return {"output": made, "argument": arrays, "captured": self.plan.captured}[returns.kind][returns.number]
        return returns and type(returns)(self._result(item, arrays, made) for item in returns)


@dataclass(eq=False)
class BoundCall:
    """A call with all its arguments fixed. Calling it runs the launches again, on what the arrays hold by then."""

    device: Device
    steps: list[Step]
    result: Any
    stream: int
    kept: list[Any]

    @classmethod
    def chain(cls, calls: Sequence[BoundCall]) -> BoundCall:
        """The calls one after another, as one program."""
        steps = [step for call in calls for step in call.steps]
        return cls(calls[0].device, steps, calls[-1].result, calls[0].stream, list(calls))

    @cached_property
    def _program(self) -> Program:
        return self.device.program(self.steps)

    def __call__(self) -> Any:
        if self.steps:
            self._program.run((), self.stream)
        return self.result
