"""Random NumPy programs that change arrays: through views that alias, and in arguments that overlap.

Every value is a short binary fraction, so results are exact. A line is kept if NumPy runs it in every call.
"""

import dataclasses
import random
import re

import numpy as np

from tests.properties.numpy_programs import Call, Program, _each, enter, quietly

DTYPES = ["float32", "float32", "float64", "int32", "int64", "int16", "complex64"]
LAYOUTS = _each("""
    a, b; a, b; a, b; a, b; a.T, b; a, b[::-1]; a[:, 1:], b[:, ::2]; a[1], b.T; a, a; a, a.T; a[1:], a[:-1]; a[0], a
    a[:, ::2], a[:, 1::2]; a.ravel()[2:], a[::-1]; a.reshape(1, *a.shape), b
""")
# In a template, X is an array, V a view of one, K a key, Y any value, I an index, J an array of them, M a mask of
# the line's first array, Z that array again, P a small number and T a dtype.
VIEWS = _each("""
    X; X; X[K]; X[K]; X[K]; X[K]; X.T; X.T[K]; X.ravel(); X.reshape(-1); X.reshape(2, -1); X.reshape(-1, 2).T; X[None]
    np.flip(X, -1); np.rot90(X); X.swapaxes(0, -1); X.squeeze(); np.split(X, [1])[1]; np.asarray(X); X.real; X.imag
    np.ascontiguousarray(X); X.astype(T, copy=False); np.einsum("ii->i", X); next(iter(X)); X.reshape(-1, order="F")
    np.atleast_2d(X); np.moveaxis(X, 0, -1); np.diagonal(X); np.expand_dims(X, -1); table; table[K]
""")
COPIES = _each("""
    V.copy(); np.copy(V); np.array(V); V.flatten(); V + P; -V; +V; V.astype(T); V[J]; X[:, J]; np.concatenate([V])
    np.zeros_like(V); np.ones(X.shape, T); np.full((3, 4), P); np.eye(4); np.arange(12.0).reshape(3, 4); np.tile(V, 1)
    np.zeros((2, 3), T, order="F"); np.array([[1, 2], [3, 4]]).T; np.roll(V, 0); V.sum(0); V.sum(()); np.pad(V, 0)
    np.where(V.real > 0, 1, 2); X.flat[K]; np.stack([V], -1); np.take(V, 0, 0); copy.copy(V)
    np.repeat(V, 1, 0); V.conj(); (m := X)[m.real > P]; (m := X)[m.real[:, 0] >= 0]
""")
PARTS = _each("""
    I; I; I; :; :; 1:; 1:; :-1; :-1; 1:-1; ::2; ::-1; -2::-2; 1:3; I:; :I; I:I; 5:; None; ...; J; J; [True, False, True]
""")
INDICES = _each("0; 0; 1; 1; -1; -1; 2; -2; s; np.int8(1); X.shape[0] - 1; X.shape[-1] // 2; X.real.argmax() % 2")
ARRAYS_OF_INDICES = _each("""
    [0, 1]; [1, 0]; [1, 1, 0]; [-1]; [[0], [1]]; np.arange(2); (X.real.ravel()[:3] > 0) * 1
    np.argsort(X.real.ravel()[:2], kind="stable")
""")
MASKS = _each("Z.real > P; Z.real > P; Z == P; Z.real[:, 0] > 0; Z.real % 2 == 0; np.eye(*Z.shape) > 0")
VALUES = _each(
    "P; P; t; gain; V; V; V; V; V + V; V * P; V - 1; V.sum(); V.sum(0); [1, 2]; X.ravel()[I]; Z[K]; Z[K] + Z[K]"
)
WRITES = [
    *["Z[K] = Y"] * 8,
    *["Z[K] O Y"] * 5,
    *["Z O Y"] * 3,
    *_each("""
        Z[...] = Y; Z.T[K] = Y; Z[K][K] = Y; Z[K], Z[K] = Z[K], Z[K]; Z[[0, 1]] = Z[[1, 0]]; Z[M] = P; Z[M] O P
        Z[(m := M)] = Z[m] * 2 - 1; Z[(m := M)] += V[m]; Z[:, Z.real[0] > 0] = Y; Z[M, 0] = P; np.add(V, Y, out=Z)
        np.negative(V, Z); np.subtract(Y, V, out=Z[K]); np.add(Z, P, out=Z, where=M); np.sum(V, 0, out=Z[K])
        np.matmul(V, V, out=Z); np.cumsum(V, 0, out=Z); np.add.at(Z, J, Y); np.add.at(Z, (J, J), Y); Z.fill(P)
        np.maximum.at(Z, J, P); np.fill_diagonal(Z, Y); np.copyto(Z, Y); np.copyto(Z, Y, where=M); np.putmask(Z, M, Y)
        np.place(Z, M, [1, 2]); np.put(Z, J, Y); Z.flat[K] = Y; Z.flat[::3] O P; Z.real = Y; Z.imag O Y; Z.sort(0)
        Z[(Z.real.ravel() // 2).astype(int)[abs(Z.ravel()) < 3]] O P
        np.add.at(Z, abs(Z).astype(int)[abs(Z) < 2], 1)
        for row in Z: row O Y; Z[M] = Y
    """),
]
# NumPy does not say what these do where the array is also the value.
_UNSAFE_OVERLAP = re.compile(r"fill_diagonal|putmask|np\.put\(|\.flat\[.*\] = |\[[^]]*(>|==)[^=]*\] = ")
_CHOICES = {"V": VIEWS, "Y": VALUES, "I": INDICES, "J": ARRAYS_OF_INDICES, "M": MASKS}
_CHOICES |= {"P": _each("0; 1; 2; -3; 0.5; True"), "O": _each("+=; +=; -=; *=; //=; %=")}


class Writer:
    def __init__(self, seed, number):
        self._random = choices = random.Random(f"writing {seed} {number}")
        layout, self._dtypes = choices.choice(LAYOUTS), choices.choices(DTYPES, k=2)
        dynamic = choices.choice([{}, {}, {}, {"a": [0], "b": [0]}])
        rows, columns, length = choices.randint(2, 4), choices.randint(3, 4), choices.choice([4, 20])
        calls = [self._call((rows + k * bool(dynamic), columns), length, layout) for k in range(2)]
        self.program, self._arrays = Program(["import copy"], {}, calls, dynamic), ["a", "b"]

    def _call(self, shape, length, layout):
        draw = np.random.default_rng(self._random.getrandbits(32))
        a, b = (draw.integers(-4, 5, shape).astype(dtype) for dtype in self._dtypes)
        state = {"gain": 2.0, "scale": 1, "table": draw.integers(-4, 5, length).astype("float32")}
        return Call((a * (1 + 2j) if a.dtype.kind == "c" else a, b, 1, self._random.choice([1.5, -2.0])), state, layout)

    def _filled(self, template, first):
        choose = self._random.choice

        def part(match):
            if match[0] in "XZT":
                return {"X": choose(self._arrays), "Z": first, "T": repr(choose(self._dtypes))}[match[0]]
            if match[0] == "K":
                return self._filled(", ".join(self._random.choices(PARTS, k=choose([1, 1, 2, 2, 3]))), first)
            return self._filled(choose(_CHOICES[match[0]]), first)

        return re.sub(r"(?<![.\w\"])[XZTKVYIJMPO]\b", part, template)

    def _run(self, lines):
        """The variables at the end of each call."""
        program = dataclasses.replace(self.program, lines=self.program.lines + lines, results={"locals()": 0})
        function = program.function()
        with quietly("raise"):
            return [
                {**function(*enter(function, call))[0], "table": function.__globals__["table"].copy()}
                for call in program.calls
            ]

    def _keeps(self, lines, name=None):
        try:
            runs = self._run(lines)
        except Exception:
            return False
        values = [run[each] for run in runs for each in [*self._arrays, "table", name or "a"]]
        if not all(isinstance(value, np.ndarray | np.generic) and _is_exact(value) for value in values):
            return False
        self.program.lines += lines
        return True

    def add_a_name(self):
        name, group = f"v{len(self.program.lines)}", self._random.choice([VIEWS, VIEWS, COPIES])
        template = self._random.choice(group)
        if any(self._keeps([f"{name} = {self._filled(template, 'a')}"], name) for _ in range(4)):
            self._arrays.append(name)
            self.program.results[name] = None

    def add_a_write(self):
        template = self._random.choice(WRITES)
        if _UNSAFE_OVERLAP.search(template.replace("[M]", "[>]")):
            template = template.replace("Y", "np.copy(Y)")
        for _ in range(12):
            first = self._random.choice([*self._arrays, *self._arrays[-2:], "table"])
            if self._keeps([self._filled(template, first)]):
                return


def _is_exact(values):
    parts = np.array([values.real, values.imag], float)
    return values.size < 100 and bool(np.all((abs(parts) < 256) & (parts * 8 == np.round(parts * 8))))


def write(seed, number):
    writer = Writer(seed, number)
    for step in writer._random.choices([writer.add_a_name, writer.add_a_write], [2, 3], k=7):
        step()
    writer.program.results["a"] = None
    return writer.program
