"""LLVM's part: from a module's text to machine code, through the on-disk cache."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite
import llvmlite.binding as llvm

from treadle.lang import Kernel, Target
from treadle.targets import store
from treadle.targets.lowering import launch_parameters, lower

#: Changes whenever the same module would compile differently.
PIPELINE = f"2 llvmlite {llvmlite.__version__}"
#: A stack that is not empty, in an AMD kernel's metadata: as text, or as MessagePack.
_AMD_SPILL = re.compile(rb"\.private_segment_fixed_size(?!: 0\n|\x00)")
_FEWEST_REGISTERS = '"amdgpu-sched-strategy"="iterative-minreg"'


@dataclass(frozen=True)
class Module:
    """A kernel as LLVM's input, with what a launch needs to know of it."""

    name: str
    parameters: tuple[str, ...]
    threads: int
    shared_bytes: int
    machine: tuple[str, str, str]
    text: str

    @classmethod
    def of(cls, kernel: Kernel, target: Target) -> Module:
        parameters = tuple(launch_parameters(kernel))
        return cls(kernel.name, parameters, kernel.threads, kernel.shared_bytes, target.llvm, lower(kernel, target))

    @cached_property
    def key(self) -> str:
        return store.key_of(PIPELINE, *self.machine, self.text)

    def binary(self) -> bytes:
        """An object file, or PTX for NVIDIA. It comes from the cache if it is there."""
        return store.fetch(self.key) or store.keep(self.key, self._compile())

    def assembly(self) -> str:
        return self._emit(as_text=True).decode()

    def _compile(self) -> bytes:
        return self._emit(as_text=self.machine[0].startswith("nvptx"))

    def _emit(self, as_text: bool) -> bytes:
        """An AMD kernel that spills is compiled again, with the scheduler that saves registers before time."""
        for attributes in ("", _FEWEST_REGISTERS):
            machine, module = self._optimised(attributes)
            code = machine.emit_assembly(module).encode() if as_text else bytes(machine.emit_object(module))
            if not _AMD_SPILL.search(code):
                break
        return bytes(code)

    def _optimised(self, attributes: str = "") -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
        machine = target_machine(*self.machine)
        module = llvm.parse_assembly(self.text.replace(") nounwind ", f") nounwind {attributes} ", 1))
        module.data_layout = str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return machine, module


@cache
def start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.set_option("treadle", "--nvptx-short-ptr")  # Shared-memory addresses are 32 bits.


@cache
def target_machine(triple: str, processor: str, features: str) -> llvm.TargetMachine:
    start_llvm()
    return llvm.Target.from_triple(triple).create_target_machine(
        processor, features, opt=3, reloc="pic", codemodel="small"
    )
