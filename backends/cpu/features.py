"""The extensions of an instruction set that compiled code may use, and whether this processor has them."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from kernelgen._core.target.processors import can_detect, host_features, host_machine

# Linux's name for each extension that a compiler uses unasked, and the macro that says that it may.
X86 = {
    **{name: f"__{name.upper()}__" for name in ("ssse3", "sse4_1", "sse4_2", "sse4a", "popcnt", "movbe", "gfni")},
    **{name: f"__{name.upper()}__" for name in ("avx", "avx2", "fma", "fma4", "xop", "tbm", "f16c", "bmi2")},
    **{f"avx512{name}": f"__AVX512{name.upper()}__" for name in ("f", "cd", "dq", "bw", "vl", "er", "ifma", "vbmi")},
    **{f"avx512_{name}": f"__AVX512{name.upper()}__" for name in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16")},
    "avx512_fp16": "__AVX512FP16__",
    "avx_vnni": "__AVXVNNI__",
    "pni": "__SSE3__",
    "bmi1": "__BMI__",
    "abm": "__LZCNT__",
}
AARCH64 = {
    "atomics": "__ARM_FEATURE_ATOMICS",
    "fphp": "__ARM_FEATURE_FP16_SCALAR_ARITHMETIC",
    "asimdhp": "__ARM_FEATURE_FP16_VECTOR_ARITHMETIC",
    "asimdrdm": "__ARM_FEATURE_QRDMX",
    "asimddp": "__ARM_FEATURE_DOTPROD",
    "asimdfhm": "__ARM_FEATURE_FP16_FML",
    "fcma": "__ARM_FEATURE_COMPLEX",
    "sha3": "__ARM_FEATURE_SHA3",
    "sve": "__ARM_FEATURE_SVE",
    "sve2": "__ARM_FEATURE_SVE2",
    "i8mm": "__ARM_FEATURE_MATMUL_INT8",
    "bf16": "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC",
}
_MACROS = {"x86_64": X86, "i686": X86, "aarch64": AARCH64}


class Processor(NamedTuple):
    """What some machine code needs."""

    machine: str
    features: tuple[str, ...]

    def why_not_here(self) -> str | None:
        """None if this processor can run the code, as far as the system tells."""
        if self.machine != host_machine():
            return f"needs a processor of the kind {self.machine}, but this one is {host_machine()}"
        missing = [name for name in self.features if can_detect(name) and name not in host_features()]
        return f"needs a processor with {', '.join(missing)}, which this one lacks" if missing else None


def processor_with(machine: str, macros: Container[str]) -> Processor:
    return Processor(machine, tuple(name for name, macro in _MACROS.get(machine, {}).items() if macro in macros))
