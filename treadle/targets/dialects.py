"""What differs in LLVM IR between CPUs and each make of GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Dialect:
    global_pointer: str
    shared_pointer: str
    #: A line of IR, in which `{pointer}` is an address, and `{locality}` is LLVM's number for a cache.
    prefetch: str
    #: GPUs only: the calling convention, the calls that give the indices, and the two barriers.
    convention: str = ""
    thread: str = ""
    block: str = ""
    block_barrier: str = ""
    wave_barrier: str = ""
    #: Function attributes, in which `{threads}` and `{residency}` are the kernel's.
    attributes: str = ""
    stack: str = ""
    atomic_order: str = "seq_cst"
    #: Inline assembly's constraint letters, for f32 and for other registers by their bits.
    register_classes: Mapping[str | int, str] = field(default_factory=dict)
    #: Lines that end the module.
    metadata: str = ""


def _fenced(scope: str, barrier: str) -> str:
    """AMD's barriers order no memory by themselves."""
    return f'fence syncscope("{scope}") release\ncall void @{barrier}()\nfence syncscope("{scope}") acquire'


DIALECTS = {
    "cpu": Dialect(
        "ptr",
        "ptr",
        "call void @llvm.prefetch.p0({pointer}, i32 0, i32 {locality}, i32 1)",
        attributes=(
            'alignstack(64) "stackrealign" "min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins"'
        ),
    ),
    "nvidia": Dialect(
        "ptr addrspace(1)",
        "ptr addrspace(3)",
        'call void asm sideeffect "prefetch.global.L2 [$0];", "l"({pointer})',
        "ptx_kernel",
        "llvm.nvvm.read.ptx.sreg.tid.x",
        "llvm.nvvm.read.ptx.sreg.ctaid.x",
        "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)",
        "call void @llvm.nvvm.bar.warp.sync(i32 -1)",
        'convergent "nvvm.reqntid"="{threads}" "nvvm.minctasm"="{residency}"',
        atomic_order='syncscope("device") acq_rel',
        register_classes={"f32": "f", 32: "r", 64: "l"},
    ),
    "amd": Dialect(
        "ptr addrspace(1)",
        "ptr addrspace(3)",
        "call void @llvm.prefetch.p1({pointer}, i32 0, i32 3, i32 1)",
        "amdgpu_kernel",
        "llvm.amdgcn.workitem.id.x",
        "llvm.amdgcn.workgroup.id.x",
        _fenced("workgroup", "llvm.amdgcn.s.barrier"),
        _fenced("wavefront", "llvm.amdgcn.wave.barrier"),
        'convergent "amdgpu-flat-work-group-size"="{threads},{threads}" "uniform-work-group-size"="true"',
        stack=", addrspace(5)",
        atomic_order='syncscope("agent") acq_rel',
        # Version 5 is the newest that every ROCm 6 loads.
        metadata='!llvm.module.flags = !{!9}\n!9 = !{i32 1, !"amdhsa_code_object_version", i32 500}\n',
    ),
}
