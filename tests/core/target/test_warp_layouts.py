"""Which lane holds which element, against the package `tensor-layouts`. It counts elements down each column."""

import itertools

import pytest
from tensor_layouts import atoms_nv

from kernelgen._core.target.instructions import GPUS, WARP_LOADS

ATOMS = {
    "float16": atoms_nv.SM80_16x8x16_F32F16F16F32_TN,
    "bfloat16": atoms_nv.SM80_16x8x16_F32BF16BF16F32_TN,
    "int8": atoms_nv.SM80_16x8x32_S32S8S8S32_TN,
}


def elements(fragment, threads=32):
    places = itertools.product(range(threads), range(fragment.count))
    return [(lane, value, fragment.element(lane, value)) for lane, value in places]


@pytest.mark.parametrize("instruction", GPUS, ids=lambda each: each.name)
def test_the_fragments_of_a_product(instruction):
    is_dot = instruction.is_dot_product
    atom = atoms_nv.SM61_1x1x4_S32S8S8S32 if is_dot else ATOMS[instruction.left.dtype.removeprefix("u")]
    assert instruction.shape == atom.shape_mnk
    sizes = dict(zip("mnk", atom.shape_mnk, strict=True))
    parts = {"mk": instruction.left, "nk": instruction.right, "mn": instruction.sums}
    for ((row, column), part), layout in zip(parts.items(), (atom.a_layout, atom.b_layout, atom.c_layout), strict=True):
        for lane, value, at in elements(part, instruction.threads):
            assert layout(lane, value) == at[row] + at[column] * sizes[row]


@pytest.mark.parametrize(("name", "bits"), WARP_LOADS)
def test_what_a_load_gives_each_lane(name, bits):
    atom = atoms_nv.SM75_U16x8_LDSM_T if "transposed" in name else atoms_nv.SM75_U32x4_LDSM_N
    # The template then picks these bytes from each two words.
    picked = [0, 2, 4, 6, 1, 3, 5, 7] if "bytes" in name else range(8)
    for lane, value, at in elements(WARP_LOADS[name, bits]):
        loaded = value // 8 * 8 + picked[value % 8]
        assert atom.dst_layout_bits(lane, loaded * bits) == atom.src_layout_bits(at["m"], at["k"] * bits)
