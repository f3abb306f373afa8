"""Random NumPy programs with loops and tests of data, which change arrays that alias and arguments that overlap.

As in `writing_programs`, results are exact, and a statement is kept if NumPy runs it in every call.
"""

import dataclasses
import random
import re

import numpy as np

from tests.properties.numpy_programs import Call, Program, _each, enter, quietly

DTYPES = ["float64", "float64", "float32", "float32", "int64", "int32", "complex128", "complex64"]
# Of two arrays with n + 1 rows and columns.
LAYOUTS = [
    *["a[1:, 1:].copy(), b[1:, 1:].copy()"] * 8,
    *_each("""
        a, b; a, b; a.T, b; a[1:, 1:], b[::-1][1:, 1:]; a, a; a, a.T; a[1:, 1:], a[:-1, :-1]; a[:-1, 1:], a[1:, 1:]
    """),
]
# What each variable starts as.
STARTS = {
    "p": "(abs(b[-1].real) * 3).astype(int) % n",
    "u": "a[0].copy(); b[1] * 1; a[1]; a[:, 0]; b[-1, ::-1]; np.zeros(n, a.dtype); np.ones_like(a[0])",
    "v": "b[0].copy(); a[2] + 1; b[:, -1]; u; u[::-1]; np.arange(n).astype(a.dtype); np.zeros_like(u)",
    "w": "np.zeros_like(a); np.zeros((n, n), a.dtype); b.copy(); a.T; b[::-1]; a + b",
    "x": "0.0; 1.0; 0; t; a[0, 0]; b[1, 2]",
    "y": "0.0; 2; a[-1, 0]",
    "k": "0; 0; 1; s",
}
# In a template, A is a matrix, U a vector, L the index of a loop, I any index, K a slice, X a carried scalar, S any
# scalar, R a row or the like, C a condition, G a range, P a small number and O an operator. Where a letter has a digit,
# it is drawn once for the statement.
CHOICES = {
    "A": "a; a; b; w; w",
    "U": "u; u; v",
    "X": "x; x; y",
    "P": "1; 2; -1; 3; -2",
    "O": "=; =; =; +=; +=; -=",
    "I": """L; L; L; L; L; L; L; L; L - 1; L - 1; L + 1; L - 2; L + 2; n - 1 - L; -L; L // 2; 2 * L % n; (L + L) % n
        L - L; 0; -1; 1; p[L]; k % n; k; min(L + 1, n - 1); max(L - 1, 0)""",
    "K": ":; :; 1:; :-1; 1:-1; ::2; ::-1; :L; :L; L:; L + 1:; :L + 1; L:L + 2; L::2; L::-1; p[L]:; p[L - 1]:p[L]; :k",
    "E": "A[I, I]; A[I, I]; A[I][I]; U[I]; U[I]",
    "S": """E; E; E; E; E + E; E - E; E * P; E * E; X; X + E; P; L; k; t; -E; max(E.real, X.real); min(E.real, P)
        F(E, S); (S if C else S); R.sum(); A[I, K1] @ U[K1]; U.real.max(); abs(E.real); E.real % 3; E.real // 2
        int(E.real); sum(U[q] for q in G); E.conjugate(); E.imag; table[L]; U.real.argmax(); (C); len(U[K])""",
    "R": """A[I]; A[I]; A[:, I]; U; U[::-1]; A[I] + U; U * P; U - S; np.roll(U, 1); np.minimum(U.real, A[I].real)
        A.sum(0)""",
    "C": """E.real > 0; E.real > E.real; E.real < X.real; E == P; L % 2 == 0; L > 1; L == L; L < s; k < 3; p[L] > 1
        t > 0; X.real > 2; C and C; C or C; not C; (U.real > 2).any(); 0 < I < n - 1; E""",
    "G": """range(n); range(n); range(n); range(1, n); range(1, n); range(n - 1); range(1, n - 1); range(2, n - 2)
        range(s); range(s); range(1, s); range(s, n); range(n - 1, -1, -1); range(n - 2, 0, -1); range(s, 0, -1)
        range(0, n, 2); range(1, n - 1, 3); range(n - 1, 0, -2); reversed(range(n)); range(L); range(L); range(L + 1, n)
        range(L, n); range(L, -1, -1); range(p[L]); range(p[L - 1], p[L]); range(0, n, s + 1); range(-2, s)
        range(k % n)""",
}
STATEMENTS = [
    *["E O S"] * 8,
    *["X O S", "X += E", "A1[L, L] O A1[I, I] + S", "U1[L] O U1[I] + S", "A[I] O R", "A[:, I] O R"] * 2,
    *_each("""
        A[I, K1] O U[K1]; A[K1, I] O A[I, K1]; U[K] O S; A[K, K] O S; A1[K1, K2] -= A[K1, I, None] * U[K2]; U[:] = R
        U O R; U += S; U1[1:] O U1[:-1]; A1[1:-1] = A1[:-2] - A1[2:]; A[...] O A.T; u, v = v, u; a, b = b, a
        a, w = w, a; u = A[I]; v = u; x, y = y, x + S; E1, E2 = E2, E1; A1[[I1, I2]] = A1[[I2, I1]]; k += 1; k += 1
        k -= 1; k += L; k = L; k = p[L]; k += C; X1 = max(X1.real, E.real); X1 = min(E.real, X1.real)
        E1 = max(E1.real, S.real); X *= P; X1 = S - X1; E *= P; U[p[L]] += S; p[L] = p[I]; np.add.at(U, p, S)
        U1[U1.real > S.real] O P; U[p] = R; H(A[I], I, S); H(U, I, S); X = W(R, S); np.add(R, R, out=U); table[L] += P
        X1 = X1 * 1j + E
    """),
]
JUMPS = _each("break; break; continue; continue; return")
# The lines before a loop's body and after it. Q is its index.
LOOPS = [
    *[(["for Q in G:"], [])] * 12,
    (["for Q, X in enumerate(U):"], []),
    (["for Q, (u, y) in enumerate(zip(A, U)):"], []),
    (["for Q in p:"], []),
    (["Q = 0", "while Q < n - 1:", "    Q += 1"], []),
    (["Q = s", "while Q > 0 and (C):", "    Q -= 1"], []),
    (["Q = -1", "while True:", "    Q += 1 + (p[Q] > 2)", "    if Q >= n:", "        break"], []),
    (["for Q in G:"], ["else:", "    k += 2"]),
]
HELPERS = {
    "F": ["def F(c, d):", "    if c.real > d.real:", "        return c - d", "    return d"],
    "H": ["def H(r, at, c):", "    for q in range(at):", "        r[q] += c", "    r[at] = r[0]"],
    "W": [
        *["def W(r, c):", "    for q in range(len(r)):", "        if r[q].real > c.real:", "            return q"],
        "    return -1",
    ],
}
# A scalar's type may depend on the path that Python takes, which `kg.jit` does not follow.
RESULTS = ["u", "v", "w", "p", "np.complex128(0) + x", "np.complex128(0) + y", "np.int64(0) + k"]
_MOST_LINES = 8
_SHARED = re.compile(r"(?<![.\w])[AUXPOIKESRCGL]\d?\b")


class Writer:
    def __init__(self, seed, number):
        self._random = choices = random.Random(f"looping {seed} {number}")
        dtypes = choices.choices(DTYPES, k=2) if choices.random() < 0.2 else [choices.choice(DTYPES)] * 2
        dynamic = choices.choice([{}, {}, {}, {name: {0: "n", 1: "n"} for name in "ab"}])
        size, layout = choices.choice([5, 5, 5, 6, 6, 7, 11, 18]), choices.choice(LAYOUTS)
        self._deepest = 3 if size < 7 else 2
        counts = [choices.randint(2, 4), choices.randint(0, 4)]
        calls = [self._call(size + k * bool(dynamic), dtypes, count, layout) for k, count in enumerate(counts)]
        self._starts = {name: choices.choice(_each(text)) for name, text in STARTS.items()}
        self._statements, self._program = [], Program([], {}, calls, dynamic)

    def _call(self, size, dtypes, count, layout):
        draw = np.random.default_rng(self._random.getrandbits(32))
        parts = [draw.integers(-3, 4, (2, size, size)) for _ in dtypes]
        a, b = ((x + 1j * y if "complex" in t else x).astype(t) for (x, y), t in zip(parts, dtypes, strict=True))
        state = {"gain": 2.0, "scale": 1, "table": draw.integers(-4, 5, 20).astype("float32")}
        return Call((a, b, count, self._random.choice([1.5, -2.0])), state, layout)

    def _filled(self, template, indices):
        drawn = {}

        def part(match):
            if match[0] in drawn:
                return drawn[match[0]]
            options = [*indices, *indices[-1:]] or ["s"] if match[0] == "L" else _each(CHOICES[match[0][0]])
            text = self._filled(self._random.choice(options), indices)
            text = f"({text})" if match[0][0] in "SCR" and " " in text else text
            return drawn.setdefault(match[0], text) if match[0][1:] else text

        return _SHARED.sub(part, template)

    def _simple(self, indices):
        """Where two vectors of different strides overlap, NumPy's `=` may read what it has just written."""
        template = re.sub(r" ([O=]) (R|[UA]\[(I, )?K1\])$", r" \1 np.copy(\2)", self._random.choice(STATEMENTS))
        return self._filled(template, indices)

    def _block(self, indices, depth):
        count = self._random.choice([1, 1, 1, 2, 2, 3])
        return [f"    {line}" for _ in range(count) for line in self._statement(indices, depth + 1)]

    def _statement(self, indices, depth):
        chance = self._random.random()
        if depth == 0 or (chance < 0.45 / len(indices) ** 2 and depth < self._deepest):
            index = "ijlm"[len(indices)]
            head, tail = ([line.replace("Q", index) for line in lines] for lines in self._random.choice(LOOPS))
            head = [self._filled(line, [*indices, index] if "while" in line else indices) for line in head]
            return [*head, *self._block([*indices, index], depth), *tail]
        if chance < 0.8 or depth > 3:
            return [self._simple(indices)]
        test = [self._filled("if C:", indices)]
        if chance < 0.87:
            return [*test, *self._block(indices, 3)[: self._random.randint(0, 1)], f"    {self._random.choice(JUMPS)}"]
        otherwise = ["else:", *self._block(indices, depth)] if chance < 0.92 else []
        return [*test, *self._block(indices, depth), *otherwise]

    def program(self, statements=()):
        """With only the variables and helpers that it uses."""
        lines = [*self._statements, *statements]
        for name, start in reversed(self._starts.items()):
            lines = [f"{name} = {start}", *lines] if re.search(rf"\b{name}\b", "\n".join(lines)) else lines
        text = "\n".join(lines)
        results = [each for each in RESULTS if re.search(rf"\b{each[-1]}\b", text)] or ["a"]
        lines = [re.sub("return$", f"return {', '.join(results)},", line) for line in lines]
        helpers = [line for name, helper in HELPERS.items() if f"{name}(" in text for line in helper]
        return dataclasses.replace(
            self._program, lines=[*helpers, "n = len(a)", *lines], results=dict.fromkeys(results)
        )

    def add(self, draw):
        for _ in range(200):
            if len(statements := draw()) <= _MOST_LINES and _is_exact(self.program(statements)):
                self._statements += statements
                return

    def add_a_loop(self):
        self.add(lambda: self._statement([], 0))

    def add_a_statement(self):
        self.add(lambda: [self._simple([])])


def _is_exact(program):
    """Whether the values are so short that the order of a sum does not matter."""
    values = []
    try:
        function = program.function()
        with quietly("raise"):
            for call in program.calls:
                values += [*function(*(given := enter(function, call))), *given]
    except Exception:
        return False
    parts = np.concatenate([np.ravel(each) for each in values]).astype(complex).view(float)
    return bool(np.all((abs(parts) < 2048) & (parts * 4 == np.round(parts * 4))))


def write(seed, number):
    writer = Writer(seed, number)
    loop, statement = writer.add_a_loop, writer.add_a_statement
    for step in writer._random.choice([[loop]] * 4 + [[loop, loop], [statement, loop], [loop, statement]]):
        step()
    return writer.program()
