"""What a GPU holds back while another library captures a graph, with the driver's calls recorded."""

from types import SimpleNamespace

import pytest

from treadle import DeviceError
from treadle.runtime import gpu


class Recorded(gpu.Gpu):
    name, memory_bytes = "recorded", 1 << 20

    def __init__(self):
        super().__init__()
        self.calls = []

    def reserve(self, size):
        self.calls.append(("reserve", size))
        return size

    def release(self, address):
        self.calls.append(("release", address))

    def is_capturing(self, stream):
        return stream == 7


Recorded.__abstractmethods__ = frozenset()


def test_nothing_is_freed_or_allocated_during_a_capture(monkeypatch):
    device, capture = Recorded(), SimpleNamespace(running=False)
    monkeypatch.setattr(gpu, "CAPTURE_WATCHERS", [lambda: capture.running])
    buffer = device.allocate(16)
    capture.running = True
    del buffer
    for refused in (lambda: device.allocate(32), device.synchronize):
        with pytest.raises(DeviceError, match="once before the capture"):
            refused()
    assert device.calls == [("reserve", 16)]
    capture.running = False
    device.allocate(64)
    assert device.calls[1:] == [("release", 16), ("reserve", 64), ("release", 64)]


@pytest.mark.parametrize(("stream", "is_freed"), [(3, True), (7, False)])
def test_scratch_that_was_captured_outlasts_a_larger_one(stream, is_freed):
    device = Recorded()
    device.scratch(16, stream)
    device.scratch(32, stream)
    assert (("release", 16) in device.calls) == is_freed
