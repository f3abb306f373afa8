"""Prints the coefficients in the compiler's coefficients.py. Run `python -m tests.fit_math`, with mpmath.

Each polynomial makes the largest weighted error small, by Lawson's method: a least-squares fit is repeated, and each
point counts for more in proportion to its last error. The weight turns the polynomial's error into the function's
relative error.
"""

import textwrap

import numpy as np
from mpmath import mp

mp.dps = 60
HALF_LN2, LARGEST_RATIO = mp.ln2 / 2, 3 - 2 * mp.sqrt(2)
# The largest square of a reduced angle, with room for an error in choosing its quadrant.
QUADRANT = (mp.pi / 4 + 0.002) ** 2


def fit(terms, low, high, function, weight):
    count = 4 * terms
    points = [low + (high - low) * (1 + mp.cospi(mp.mpf(2 * k + 1) / (2 * count))) / 2 for k in range(count)]
    powers = np.array([[weight(x) * x**power for power in range(terms)] for x in points])
    wanted, shares = np.array([weight(x) * function(x) for x in points]), np.ones(count, object)
    for _ in range(12):
        weighted = powers.T * shares
        solution = mp.lu_solve(mp.matrix((weighted @ powers).tolist()), mp.matrix((weighted @ wanted).tolist()))
        errors = abs(powers @ np.array(list(solution)) - wanted)
        shares = shares * errors / errors.max()
    return list(solution)


def atanh_ratio(z):
    return mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def sine_ratio(z):
    return mp.sinc(mp.sqrt(z))


def cosine(z):
    return mp.cos(mp.sqrt(z))


def atan_ratio(z):
    return mp.atan(mp.sqrt(z)) / mp.sqrt(z)


def erf_ratio(z):
    return mp.erf(mp.sqrt(z)) / mp.sqrt(z)


def problems(bits):
    """The number of terms, the interval, the function and the weight."""
    single = bits == 32
    return {
        "sin": (3 if single else 6, 0, QUADRANT, lambda z: (sine_ratio(z) - 1) / z, lambda z: z / sine_ratio(z)),
        "cos": (4 if single else 7, 0, QUADRANT, lambda z: (cosine(z) - 1) / z, lambda z: z / cosine(z)),
        "atan": (5 if single else 11, 0, mp.tan(mp.pi / 8) ** 2 + 0.001, lambda z: (atan_ratio(z) - 1) / z, abs),
        "log_fine": (3 if single else 5, 0, 0.063**2, lambda z: 2 * (atanh_ratio(z) - 1) / z, abs),
        "exp": (5 if single else 10, -HALF_LN2, HALF_LN2, lambda r: (mp.expm1(r) - r) / r**2, abs),
        "exp2": (6 if single else 11, -0.5, 0.5, lambda r: (2**r - 1) / r, lambda r: r / 2**r),
        "log": (3 if single else 7, 0, LARGEST_RATIO**2, lambda z: 2 * (atanh_ratio(z) - 1) / z, lambda z: z / 2),
        "erf_near": (7 if single else 12, 0, 1, lambda z: erf_ratio(z) - 1, lambda z: 1 / erf_ratio(z)),
        "erf_far": (
            *((7, 0, 3) if single else (19, 0, 5)),
            lambda d: mp.log(mp.erfc(1 + d), 2),
            lambda d: mp.erfc(1 + d),
        ),
    }


def pieces(value, bits, count):
    """Numbers that sum to the value. All but the last have this many bits."""
    if count == 1:
        return [value]
    unit = mp.mpf(2) ** (mp.floor(mp.log(abs(value), 2)) + 1 - bits)
    return [first := mp.floor(value / unit) * unit, *pieces(value - first, bits, count - 1)]


if __name__ == "__main__":
    print("COEFFICIENTS: dict[int, dict[str, tuple[float, ...]]] = {")
    for bits, rounded in ((32, np.float32), (64, float)):
        table = {name: fit(*problem) for name, problem in problems(bits).items()}
        table["ln2"] = pieces(mp.ln2, bits // 2, 2)
        table["log10_2"] = pieces(mp.log10(2), bits // 2 - 1, 2)
        table["half_pi"] = pieces(mp.pi / 2, *((11, 5) if bits == 32 else (40, 3)))
        table["centres"] = [piece for centre in (25, 41) for piece in pieces(mp.log(mp.mpf(centre) / 32), 12, 2)]
        print(f"    {bits}: {{")
        for name, numbers in table.items():
            text = f'"{name}": ({", ".join(str(rounded(float(one))) for one in numbers)}),'
            print(textwrap.fill(text, 120, initial_indent=" " * 8, subsequent_indent=" " * 12, break_on_hyphens=False))
        print("    },")
    print("}  # fmt: skip")
    digits = f"{int(mp.ldexp(mp.fdiv(2, mp.pi(prec=1300), prec=1300), 1216)):x}"
    print("\nTWO_OVER_PI = bytes.fromhex(", *(f'    "{line}"' for line in textwrap.wrap(digits, 104)), ")", sep="\n")
