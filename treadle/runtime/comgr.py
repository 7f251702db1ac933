"""Linking an AMD object file into a code object that HIP can load, with ROCm's comgr library.

AMD's own Python wrapper fits one version of the library, so this calls it directly.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import ExitStack
from ctypes import byref, c_size_t, c_uint64
from functools import cache
from typing import Any

from rocm.bindings.util.paths import get_library_path

from treadle.errors import DeviceError
from treadle.targets import store

_RELOCATABLE, _EXECUTABLE = 7, 8
#: By major version: the number of AMD_COMGR_ACTION_LINK_RELOCATABLE_TO_EXECUTABLE.
_LINK_ACTIONS = {2: 9, 3: 7}
#: The result takes its chip from the object's header, so this name serves for chips that are newer than comgr.
_KNOWN_CHIP = "gfx942"


class Comgr:
    """Each handle is a structure of one 64-bit word, which is passed as that word."""

    def __init__(self, path: str) -> None:
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise DeviceError(f"ROCm's comgr library did not load ({error}); install it, or set ROCM_PATH") from None
        major, minor = c_size_t(), c_size_t()
        self._library.amd_comgr_get_version(byref(major), byref(minor))
        self.version = f"{major.value}.{minor.value}"
        if major.value not in _LINK_ACTIONS:
            known = " or ".join(map(str, _LINK_ACTIONS))
            raise DeviceError(f"comgr {self.version} is not supported; set ROCM_PATH to a ROCm with comgr {known}")
        self._action = _LINK_ACTIONS[major.value]

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, "amd_comgr_" + name)(*arguments):
            raise DeviceError(
                f"comgr could not link a kernel ({name} gave status {status}); "
                "AMD_COMGR_REDIRECT_LOGS=stderr shows its reasons"
            )

    def link(self, relocatable: bytes, chip: str) -> bytes:
        with ExitStack() as held:

            def make(create: str, release: str, *arguments: Any) -> c_uint64:
                handle = c_uint64()
                self._call(create, *arguments, byref(handle))
                held.callback(self._call, release, handle)
                return handle

            data = make("create_data", "release_data", _RELOCATABLE)
            self._call("set_data", data, c_size_t(len(relocatable)), relocatable)
            self._call("set_data_name", data, b"kernel.o")
            inputs, outputs = (make("create_data_set", "destroy_data_set") for _ in range(2))
            self._call("data_set_add", inputs, data)
            options = make("create_action_info", "destroy_action_info")
            try:
                self._call("action_info_set_isa_name", options, f"amdgcn-amd-amdhsa--{chip}".encode())
            except DeviceError:
                self._call("action_info_set_isa_name", options, f"amdgcn-amd-amdhsa--{_KNOWN_CHIP}".encode())
            self._call("do_action", self._action, options, inputs, outputs)
            linked, size = make("action_data_get_data", "release_data", outputs, _EXECUTABLE, c_size_t(0)), c_size_t()
            self._call("get_data", linked, byref(size), None)
            contents = ctypes.create_string_buffer(size.value)
            self._call("get_data", linked, byref(size), contents)
            return contents.raw


@cache
def installed() -> Comgr:
    """The library of the ROCm that hip-python uses."""
    return Comgr(os.fsdecode(get_library_path("amd_comgr")))


def code_object(relocatable: bytes, chip: str) -> bytes:
    """The linked object, from the kernel cache if it is there."""
    key = store.key_of("comgr", installed().version, relocatable.hex())
    return store.fetch(key) or store.keep(key, installed().link(relocatable, chip))
