"""Reads what a SPIR-V module needs, and asks for IEEE's special values where the device can keep them."""

from __future__ import annotations

import array
from collections.abc import Collection, Iterator

_HEADER_WORDS = 5
_OP_EXTENSION, _OP_ENTRY_POINT, _OP_EXECUTION_MODE, _OP_CAPABILITY, _OP_TYPE_FLOAT = 10, 15, 16, 17, 22
_OP_LOOP_MERGE = 246
# By SPIR-V's capability, the target option that says whether a device has it.
_FEATURES = {10: "float64", 11: "int64", 12: "int64_atomics", 22: "int16", 39: "int8"}
_FEATURES |= {4433: "16bit_buffer", 4448: "8bit_buffer"}
# The capability and the execution mode of each, in SPV_KHR_float_controls.
FLOAT_CONTROLS = {"DenormPreserve": (4464, 4459), "SignedZeroInfNanPreserve": (4466, 4461)}


def features_of(spirv: bytes) -> list[str]:
    capabilities = (words[1] for opcode, words in _instructions(spirv) if opcode == _OP_CAPABILITY)
    return [_FEATURES[capability] for capability in capabilities if capability in _FEATURES]


def has_loops(spirv: bytes) -> bool:
    return any(opcode == _OP_LOOP_MERGE for opcode, _ in _instructions(spirv))


def with_float_controls(spirv: bytes, controls: Collection[tuple[str, int]]) -> bytes:
    """Each control comes with the width of the floats that it is for. GLSL has no words for them."""
    instructions = list(_instructions(spirv))
    if not controls or not any(opcode == _OP_TYPE_FLOAT for opcode, _ in instructions):
        return spirv
    codes = [(*FLOAT_CONTROLS[name], width) for name, width in controls]
    module, has_declared = array.array("I", spirv[: 4 * _HEADER_WORDS]), False
    for opcode, words in instructions:
        # Capabilities come first, and extensions next.
        if opcode != _OP_CAPABILITY and not has_declared:
            has_declared = True
            for capability in dict.fromkeys(code[0] for code in codes):
                module.extend(_instruction(_OP_CAPABILITY, capability))
            module.extend(_instruction(_OP_EXTENSION, *array.array("I", b"SPV_KHR_float_controls\0\0")))
        module.extend(words)
        for _, mode, width in codes if opcode == _OP_ENTRY_POINT else ():
            module.extend(_instruction(_OP_EXECUTION_MODE, words[2], mode, width))
    return module.tobytes()


def _instruction(opcode: int, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | opcode, *operands]


def _instructions(spirv: bytes) -> Iterator[tuple[int, array.array[int]]]:
    words, position = array.array("I", spirv), _HEADER_WORDS
    while position < len(words):
        count, opcode = divmod(words[position], 1 << 16)
        yield opcode, words[position : position + count]
        position += max(count, 1)
