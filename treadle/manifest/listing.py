"""A kernel's assembly, and the registers and spills that it shows."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import astuple, dataclass
from functools import cached_property

from treadle.errors import TreadleError
from treadle.targets import Module, store
from treadle.targets.compiler import target_machine


@dataclass(frozen=True)
class Listing(Module):
    """A module that compiles to its assembly, so that listings too are cached and made in parallel."""

    @cached_property
    def key(self) -> str:
        return store.key_of("assembly", Module(*astuple(self)).key)

    def _compile(self) -> bytes:
        target_machine(*self.machine).set_asm_verbosity(True)  # Spills are marked in comments.
        return self.assembly().encode()


def is_ptx(module: Module) -> bool:
    return module.machine[0].startswith("nvptx")


def listing_of(module: Module) -> Module:
    return module if is_ptx(module) else Listing(*astuple(module))


def resources(module: Module) -> str:
    assembly = listing_of(module).binary().decode()
    if is_ptx(module):
        return _from_ptxas(assembly)
    if module.machine[0].startswith("amdgcn"):
        counts = {name: int(count) for name, count in re.findall(r"\.(\w+)_count: +(\d+)", assembly)}
        spills = counts["vgpr_spill"] + counts["sgpr_spill"]
        return f"{counts['vgpr']} vector and {counts['sgpr']} scalar registers, {spills} spills"
    registers = set(re.findall(r"(?:%[xyz]mm|\bv(?=\d+\.))(\d+)", assembly))
    spilt = [int(size) for size in re.findall(r"(\d+)-byte (?:Folded )?Spill", assembly)]
    return f"{len(registers)} vector registers, {len(spilt)} spills to the stack ({sum(spilt)} bytes)"


def _from_ptxas(ptx: str) -> str:
    if (ptxas := shutil.which("ptxas")) is None:
        return "registers and spills are unknown: the driver assigns them, and ptxas is not on the PATH"
    chip = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)[0]
    command = [ptxas, "--verbose", f"--gpu-name={chip}", f"--output-file={os.devnull}", "-"]
    run = subprocess.run(command, input=ptx, capture_output=True, text=True)
    if run.returncode:
        raise TreadleError(f"ptxas refused the kernel: {run.stderr.strip().splitlines()[0]}")
    registers, spills = (re.findall(words, run.stderr)[0] for words in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    return f"{registers} registers, {spills} bytes of spills"
