"""How to read and make the arrays of each library: NumPy, PyTorch, CuPy, our own, and any that speaks DLPack."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.lang import DType
from treadle.lang.types import DTYPES
from treadle.runtime import dlpack
from treadle.runtime.arrays import Array, dense_strides, dtype_of
from treadle.runtime.device import Device
from treadle.runtime.gpu import CAPTURE_WATCHERS
from treadle.runtime.registry import GPU_KINDS


class Library:
    """How to use one library's arrays. This base serves any that speaks DLPack, on the default stream.

    `look` is the hot path: it returns an address, and a hashable form that `explain` turns into the details.
    """

    #: Whether it has `with_strides`.
    makes_views = False

    def look(self, array: Any, kept: list[Any]) -> tuple[int, Any]:
        kind, index = array.__dlpack_device__()
        name = next((f"{name}:{index}" for name, (*_, number) in GPU_KINDS.items() if number == kind), None)
        if name is None and kind not in (1, 3):
            raise InputError(f"arrays on DLPack device type {int(kind)} are not supported")
        # DLPack calls CUDA's default stream 1.
        stream = self.stream(array) or (1 if kind == 2 else 0) if name else None
        borrowed = dlpack.borrow(array.__dlpack__(stream=stream))
        kept.append(borrowed)
        return borrowed.address, (name or "cpu", *borrowed[1:4])

    def explain(self, form: Any) -> tuple[str, DType, tuple[int, ...], tuple[int, ...]]:
        """The device's name, the type, the shape, and the strides in elements."""
        device, dtype, shape, strides = form
        return device, dtype, shape, dense_strides(shape) if strides is None else strides

    def is_writable(self, array: Any) -> bool:
        return hasattr(array, "__setitem__") and not type(array).__module__.startswith("jax")

    def records_gradients(self) -> bool:
        """Whether the library now follows what is computed from an array whose `requires_grad` is set."""
        return False

    def stream(self, array: Any) -> int:
        return 0

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType, device: Device) -> tuple[Any, int]:
        """A new array and its address. It becomes this library's kind in `finish`."""
        array = Array.empty(shape, dtype, device)
        return array, array.buffer.address

    def with_strides(self, array: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        """A view of an array that `empty` made."""
        raise NotImplementedError

    def scratch(self, like: Any, size: int, device: Device, stream: int) -> tuple[Any, int]:
        buffer = device.scratch(size, stream)
        return buffer, buffer.address

    def finish(self, like: Any, made: Any) -> Any:
        home = like.__array_namespace__() if hasattr(like, "__array_namespace__") else sys.modules[_package(like)]
        return home.from_dlpack(made) if hasattr(home, "from_dlpack") else made


class _Native(Library):
    def finish(self, like: Any, made: Any) -> Any:
        return made


class _Own(_Native):
    def look(self, array: Array, kept: list[Any]) -> tuple[int, Any]:
        return array.buffer.address, (array.device.home, array.dtype, array.shape, None)

    def is_writable(self, array: Any) -> bool:
        return True


_word_at = ctypes.c_size_t.from_address
#: Where NumPy's C structure keeps the data pointer. Reading it is ten times faster than `array.ctypes.data`.
_DATA = object.__basicsize__


class _NumPy(_Native):
    makes_views = True

    def with_strides(self, array: np.ndarray, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
        return np.ndarray(shape, array.dtype, array, 0, [stride * array.itemsize for stride in strides])

    def look(self, array: np.ndarray, kept: list[Any]) -> tuple[int, Any]:
        return _word_at(id(array) + _DATA).value, (array.dtype, array.shape, array.strides)

    def explain(self, form: Any) -> tuple[str, DType, tuple[int, ...], tuple[int, ...]]:
        dtype, shape, strides = dtype_of(form[0]), form[1], form[2]
        if any(stride % dtype.size for stride in strides):
            raise InputError(f"strides {strides} are not whole {dtype} elements; pass a copy")
        return "cpu", dtype, shape, tuple(stride // dtype.size for stride in strides)

    def is_writable(self, array: np.ndarray) -> bool:
        return array.flags.writeable

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType, device: Device) -> tuple[Any, int]:
        array = np.empty(shape, dtype.numpy)
        return array, _word_at(id(array) + _DATA).value


def _torch_is_capturing() -> bool:
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


class _Torch(_Native):
    makes_views = True

    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        self.types = {dtype: getattr(torch, dtype.numpy_name) for dtype in DTYPES.values()}
        if _torch_is_capturing not in CAPTURE_WATCHERS:
            CAPTURE_WATCHERS.append(_torch_is_capturing)

    def look(self, array: Any, kept: list[Any]) -> tuple[int, Any]:
        try:
            return array.data_ptr(), (array.device, array.dtype, array.shape, array.stride(), array.is_neg())
        except RuntimeError:
            raise InputError(f"a tensor of layout {array.layout} has no plain memory; pass a dense one") from None

    def explain(self, form: Any) -> tuple[str, DType, tuple[int, ...], tuple[int, ...]]:
        device, dtype, shape, strides, negated = form
        if negated or device.type not in ("cpu", "cuda"):
            raise InputError(
                "a lazily negated tensor needs resolve_neg()" if negated else f"tensors on {device} are not supported"
            )
        name = "cpu" if device.type == "cpu" else f"{'hip' if self.torch.version.hip else 'cuda'}:{device.index}"
        return name, dtype_of(str(dtype).removeprefix("torch.")), tuple(shape), strides

    def with_strides(self, array: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return array.as_strided(shape, strides)

    def records_gradients(self) -> bool:
        return bool(self.torch.is_grad_enabled())

    def stream(self, array: Any) -> int:
        return int(self.torch._C._cuda_getCurrentRawStream(array.get_device())) if array.is_cuda else 0

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType, device: Device) -> tuple[Any, int]:
        array = like.new_empty(shape, dtype=self.types[dtype])
        return array, array.data_ptr()

    def scratch(self, like: Any, size: int, device: Device, stream: int) -> tuple[Any, int]:
        """PyTorch's allocator knows about its streams and its graph captures."""
        return (
            self.empty(like, (size,), DTYPES["u8"], device) if like.is_cuda else super().scratch(like, size, device, 0)
        )


class _CuPy(_Native):
    def stream(self, array: Any) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(array.device.id).ptr)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType, device: Device) -> tuple[Any, int]:
        with like.device:
            array = sys.modules["cupy"].empty(shape, dtype.numpy)
        return array, array.data.ptr


NUMPY, OWN = _NumPy(), _Own()


def _package(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


def _library_of(kind: type) -> Library | None:
    """The library whose arrays have this type, if they are arrays. A type may name its own in `treadle_library`."""
    if issubclass(kind, np.ndarray):
        if kind.__module__.startswith("numpy.ma"):
            raise InputError("a masked array's mask would be ignored; pass array.filled(...)")
        return NUMPY
    if kind is Array:
        return OWN
    if isinstance(own := getattr(kind, "treadle_library", None), Library):
        return own
    if issubclass(kind, np.generic) or not hasattr(kind, "__dlpack__"):  # NumPy's scalars are numbers.
        return None
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return _Torch() if "torch" in packages else _CuPy() if "cupy" in packages else Library()


library_of: Callable[[type], Library | None] = cache(_library_of)


def host_view(array: Any) -> np.ndarray:
    """A host array of any library as a NumPy array over the same memory."""
    library = library_of(type(array))
    if library is None or library is NUMPY:
        return np.asarray(array)
    kept: list[Any] = [array]
    address, form = library.look(array, kept)
    device, dtype, shape, strides = library.explain(form)
    if device != "cpu":
        raise InputError(f"a host array is needed here, and this one is on {device}")
    return dlpack.as_numpy(address, dtype, shape, strides, kept).view(dtype.numpy)
