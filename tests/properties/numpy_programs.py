"""Random NumPy programs, each with a few calls. A program is written line by line, and NumPy runs each line at once.

A value that may have been rounded is only returned. The rest are exact, so they may feed a test, a `floor` or a sort.
"""

import contextlib
import copy
import dataclasses
import itertools
import linecache
import random
import re
import types
import warnings

import numpy as np

FILE = "program.py"
FLOATS = ["float16", "float32", "float64"]
DTYPES = ["bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)), *FLOATS]
SCALAR_KINDS = ["Python bool", "Python int", "Python float", *DTYPES, "0-d"]
PAIRS = list(itertools.product(DTYPES, repeat=2))


def _each(text):
    return [item.strip() for item in text.replace("\n", ";").split(";") if item.strip()]


def _calls(names, operands):
    return [f"np.{name}({operands})" for name in names.split()]


# In a template, X is an array, Y any operand, S a scalar, N an integer from sizes, T a dtype and C a condition.
EXACT = [
    *(
        f"{left} {symbol} {right}"
        for symbol in ["+", "-", "//", "%", "&", "|", "^", "<<", ">>", "<", "<=", "==", "!=", ">"]
        for left, right in ("XY", "YX")
    ),
    *_calls("maximum minimum fmax fmin fmod copysign logical_and logical_or logical_xor nextafter isclose", "X, Y"),
    *_calls(
        "abs fabs sign signbit floor ceil trunc rint round isnan isfinite logical_not nan_to_num bitwise_count", "X"
    ),
    *_calls(
        "sort argmax argmin any all count_nonzero flip ravel squeeze transpose zeros_like ones_like diff copy", "X"
    ),
    *_each("""
        -X; +X; ~X; X.astype(T); X.astype(T); X.astype(X.dtype); X.copy(); X.flatten(); X.T; X.reshape(-1); X.squeeze()
        np.where(X > 1, Y, Y); np.where(X, Y, Y); np.where(X > S, S, S); np.clip(X, Y, Y); X.clip(S, None)
        X.clip(max=Y); X.max(); X.min(0); X.max(-1, keepdims=True); X.argmax(-1); np.argsort(X, kind="stable")
        np.maximum.accumulate(X); X[0]; X[-1]; X[N % len(X)]; X[1:]; X[:N]; X[N:]; X[::-1]; X[..., None]; X[None]
        X[..., 0]; X[[0, -1]]; X[-N:]; X[X.shape[0] // 2]; X[[X.shape[0] - 1, 0]]; X.ravel()[X.argmax()]
        X.ravel()[-1 - X.argmin()]; X[0].reshape(-1); np.concatenate([X, X], None); np.concatenate([X, X])
        np.stack([X, X]); np.hstack([X, Y]); np.vstack([X, X]); np.searchsorted(np.sort(X, None), Y)
        np.searchsorted(np.sort(X, None), Y, side="right"); np.roll(X, N); np.full_like(X, S); np.zeros_like(X, T)
        np.pad(X, 1); np.pad(X, (0, 1), constant_values=S); np.tile(X, 2); np.repeat(X, 2); np.take(X, [0, -1])
        np.broadcast_to(X, (2, *X.shape)); np.tril(X); np.diag(X); np.round(X, -1); X + np.arange(X.shape[-1])
        X + np.ones(X.shape, T); X.astype(np.result_type(X, S)); sum(X); divmod(X, Y)[1]; X if C else X
        X + 1 if C else X[None]; X + (S if C else S); X - max(N, 2); X + {0: 1, 1: 2}.get(N, 3)
        np.nanmax(X); np.isin(X, Y); np.select([X > 1], [X], Y); np.append(X, Y); np.rot90(X); X.flatten("F")
        X.max(initial=1, where=X > 0); np.diff(X, prepend=Y); np.heaviside(X, Y); np.maximum.outer(X, Y); np.ptp(X)
    """),
]
# Exact where all their values are short binary fractions.
SUMS = [
    *_each("""
        X * Y; Y * X; X * Y; X ** 2; np.square(X); np.ldexp(X, Y); X.sum(); X.sum(0); X.sum(-1, T); X.prod(-1)
        X.cumsum(); np.cumprod(X, -1); X @ X; X @ X.T; np.dot(X, Y); np.outer(X, Y); np.trace(X); np.add.reduce(X)
        X * N; np.einsum("...i,...i", X, X); np.tensordot(X, X, 0); np.bincount(np.ravel(X > 0), np.ravel(X), 2)
        np.nansum(X); X.sum(-1, where=X > 0); np.inner(X, Y); np.convolve(X, X); np.polyval([2, 1], X)
        np.add(X, Y, dtype=T)
    """),
]
ROUNDED = [
    *_calls("sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tanh arctan arcsinh deg2rad reciprocal", "X"),
    *_calls("hypot arctan2 logaddexp power", "X, Y"),
    *_each("""
        X / Y; Y / X; X / Y; X ** Y; Y ** X; X ** 0.5; X ** -1; X.mean(); X.mean(0); X.var(-1); X.std(); X.var(ddof=1)
        np.linalg.norm(X); X.sum() / (N * (N - 1)); X / N; X * (1 / N); X / np.sqrt(N); X * N**-0.5; X / len(X)
        np.linspace(X.min(), X.max(), 3); np.linspace(0, S, 3); X * np.where(X > 0, 0.1, 0.7); X / math.sqrt(N)
        np.median(X); np.nanmean(X); np.gradient(X, axis=0)
    """),
]
SCALARS = _each("""
    s; s; s; s; t; t; gain; config.scale; N; N; 0; 1; 2; -3; 200; 70000; True; 0.5; -2.0; 0.1; 1.7e9; 2**40; np.T(2)
    np.T(1); (s * 2); (1 - t); (s + t); (t > 1); abs(t); np.sqrt(abs(t)); np.maximum(s, t); (t * N); np.clip(t, 0, 1)
    (N / 2); np.where(t > 1, s, 0.1); np.array(3, np.T); round(t, 1)
""")
OPERANDS = _each("X; X; X; X; S; S; S; S; [2]; [0.1]; [True]; table[:1]; table.max(); np.ones(1, np.T)")
SIZES = _each("""
    a.shape[0]; a.shape[0]; a.shape[-1]; b.shape[0]; a.size; np.size(b); len(a); (N - 1); (N // 2); (N % 2); (N + N)
    (N * N); (N * 50000) ** 2; -N; (N >> 1); min(N, 3); 2 ** (N % 4); math.ceil(N / 2); np.prod(b.shape); int(N > 2)
""")
CONDITIONS = _each("""
    N % 2 == 1; N == N; N != 3; N > 2; N; not N; N in (1, 2); N in {0, 3}; a.shape == b.shape; a.shape[1:] == (3,)
    1 < N < 4; X.dtype == np.T; X.dtype != T; X.dtype in (np.uint8, np.float32); X.dtype == X.dtype; X.dtype.kind == "f"
    X.ndim == 1; np.issubdtype(X.dtype, np.integer); X.dtype in {np.dtype(T), np.dtype(T)}; X.dtype.itemsize > 2
    X.dtype == float; isinstance(S, float); isinstance(S, int); isinstance(S, np.generic); isinstance(X, np.ndarray)
    np.isscalar(Y); isinstance(S, numbers.Integral); hasattr(S, "dtype"); np.ndim(Y) == 0; gain > 1; config.scale == 2
""")
# Each of these needs a value that only the call has.
OF_DATA = _each("""
    X.sum() == X.sum(); X.max() != 0; X[:1]; X.any(); 0 in X; X.max() in {0, 1, 2}; t == 1.5; t; t in {1.5: 0}
    max(X.max(), 1) == 1; X.max() in [X.min(), 1]; X.ravel()[0] == X.ravel()[-1]; t == t
""")
UPDATES = _each("+=; +=; -=; *=; //=; |=; %=; /=; <<=")


@dataclasses.dataclass
class Call:
    args: tuple
    # The globals' values.
    state: dict
    # The arrays that are passed, as views of the first two of `args`.
    layout: str = "a, b"


@dataclasses.dataclass
class Program:
    lines: list
    # By the name of each result, how far off it may be in each call, beyond its own rounding. None if it is exact.
    results: dict
    calls: list
    dynamic: dict

    def source(self):
        body = [*self.lines, f"return {', '.join(self.results)},"]
        return "def f(a, b, s, t):\n" + "".join(f"    {line}\n" for line in body)

    def function(self):
        """With its own globals, which `enter` sets."""
        names = {"__name__": "program", "np": np, "math": __import__("math"), "numbers": __import__("numbers")}
        linecache.cache[FILE] = 0, None, self.source().splitlines(keepends=True), FILE
        exec(compile(self.source(), FILE, "exec"), names)
        return names["f"]

    def __str__(self):
        return "\n".join([f"# dynamic={self.dynamic}", self.source(), *(f"# {call}" for call in self.calls)])


def enter(function, call):
    """The call's arguments. What the function captures is changed in place, where it can be."""
    names, state = function.__globals__, copy.deepcopy(call.state)
    names["gain"] = state["gain"]
    names.setdefault("config", types.SimpleNamespace()).scale = state["scale"]
    names.setdefault("table", state["table"])[...] = state["table"]
    a, b, *scalars = copy.deepcopy(call.args)
    return *eval(call.layout, {"np": np, "a": a, "b": b}), *scalars


@contextlib.contextmanager
def quietly(overflow="ignore"):
    with np.errstate(all="ignore", over=overflow), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class Writer:
    def __init__(self, seed, number):
        self._random = choices = random.Random(f"{seed} {number}")
        self._dtypes = PAIRS[number % len(PAIRS)]
        kind = SCALAR_KINDS[(number + number // len(PAIRS)) % len(SCALAR_KINDS)]
        kinds = kind, choices.choice(DTYPES), choices.choice(["Python int", "Python float"]), choices.choice(DTYPES)
        dynamic = choices.choice([{}, {}, {"a": [0]}, {"a": [0], "b": [0]}, {"a": [0, -1], "b": [0]}])
        form, columns, length = (
            choices.choice(["n n", "n 1", "nm m", "nm n1", "nm nm"]),
            choices.randint(1, 3),
            choices.choice([2, 20]),
        )
        rows = choices.choices(range(6), [1, 4, 4, 4, 4, 4], k=3) if dynamic else [choices.randint(1, 4)] * 2
        self._scalar, self._wide = self._value(kind, kinds[1]), choices.random() < 0.3
        self.program = Program(
            [], {}, [self._call(form, n, columns, kinds, length, bool(dynamic)) for n in rows], dynamic
        )
        self._arrays = ["a", "b"]

    def _array(self, dtype, shape, is_wide=False):
        draw = np.random.default_rng(self._random.getrandbits(32))
        values = draw.integers(0 if dtype[0] in "ub" else -6, 2 if dtype == "bool" else 7, shape)
        if dtype in FLOATS:
            return np.array(values / 2, dtype)
        if is_wide and dtype != "bool":
            ends = np.iinfo(dtype)
            return np.array(draw.choice(np.array([ends.min, ends.max, ends.max // 3, 1, 2], dtype), shape))
        return np.array(values, dtype)

    def _value(self, kind, dtype):
        if kind.startswith("Python"):
            return self._array({"bool": "bool", "int": "int64", "float": "float64"}[kind.split()[1]], ()).item()
        return self._array(dtype, ()) if kind == "0-d" else self._array(kind, ())[()]

    def _call(self, form, rows, columns, kinds, length, is_dynamic):
        kind, dtype, captured, table = kinds
        shapes = [[{"n": rows, "m": columns, "1": 1}[letter] for letter in word] for word in form.split()]
        if is_dynamic and self._random.random() < 0.15:
            shapes[1][0] = 1
        a, b = (self._array(each, shape, self._wide) for each, shape in zip(self._dtypes, shapes, strict=True))
        # An integer is part of the signature, and a build for each would only take time.
        s = self._value(kind, dtype) if "float" in kind or kind == "0-d" else self._scalar
        state = {name: self._value(captured, dtype) for name in ("gain", "scale")}
        return Call(
            (a, b, s, self._random.choice([1.5, 0.0, -0.25, 3.0])), {**state, "table": self._array(table, length)}
        )

    def _filled(self, template, depth=0):
        choose = self._random.choice

        def part(match):
            if match[0] in ("X", "T", "np.T"):
                latest = self._arrays[-2:]
                return {"X": choose(self._arrays + latest), "T": repr(choose(DTYPES)), "np.T": f"np.{choose(DTYPES)}"}[
                    match[0]
                ]
            options = {"Y": OPERANDS, "S": SCALARS, "N": SIZES[:7] if depth > 2 else SIZES, "C": CONDITIONS}[match[0]]
            filled = self._filled(
                choose(OF_DATA if match[0] == "C" and self._random.random() < 0.1 else options), depth + 1
            )
            return f"({filled})" if filled[0] == "-" or " " in filled else filled

        return re.sub(r"\bnp\.T\b|(?<![.\w])[XYSNTC]\b", part, template)

    def _run(self, lines):
        """The variables at the end of each call."""
        function = dataclasses.replace(
            self.program, lines=self.program.lines + lines, results={"locals()": 0}
        ).function()
        with quietly("raise"):
            return [function(*enter(function, call))[0] for call in self.program.calls]

    def add_a_line(self):
        name, dice = f"v{len(self.program.lines)}", self._random.random()
        if dice < 0.12:
            return self._add_an_update(name)
        group = EXACT if dice < 0.62 else SUMS if dice < 0.8 else ROUNDED
        expression = self._filled(self._random.choice(group))
        try:
            runs = self._run([line := f"{name} = {expression}"])
        except (FloatingPointError, MemoryError):
            return False
        except Exception:
            return self._add_an_error(name, line) if self._random.random() < 0.02 else False
        values = [np.asarray(run[name]) for run in runs]
        operands = [
            [np.asarray(run[used]) for used in self._arrays if re.search(rf"\b{used}\b", expression)] for run in runs
        ]
        if any(value.dtype == object or value.size > 200 for value in values) or _is_undefined(
            expression, values, operands
        ):
            return False
        self.program.lines.append(line)
        is_exact = group is EXACT or all(value.dtype.kind != "f" for value in values)
        is_exact = is_exact or (group is SUMS and all(map(_is_short, itertools.chain(values, *operands))))
        self.program.results[name] = None if is_exact else [_slack(expression, each) for each in operands]
        if is_exact and all(isinstance(run[name], np.ndarray | np.generic) for run in runs):
            self._arrays.append(name)
        return True

    def _add_an_error(self, name, line):
        self.program.lines.append(line)
        self.program.results = {name: None}
        raise StopIteration

    def _add_an_update(self, name):
        fresh = _each(
            "X.copy(); X + X; X.astype(T); np.zeros(X.shape); np.zeros_like(X); X.sum(); X[[0]]; X.flatten(); 0"
        )
        start = self._filled(
            self._random.choice(
                fresh if self._random.random() < 0.85 else _each("X; X[:1]; X.T; X[X.argmin() % 1]; table")
            )
        )
        alias = self._random.choice([f"{name}.T", name, f"{name}[...]"]) if self._random.random() < 0.15 else "a"
        lines = [
            f"{name} = {start}",
            f"{name}_ = {alias}",
            f"{name} {self._random.choice(UPDATES)} {self._filled('Y')}",
        ]
        try:
            before, runs = self._run(lines[:1]), self._run(lines)
        except Exception:
            return False
        starts = [np.asarray(run[name]) for run in before]
        operands = [[np.asarray(run[used]) for used in self._arrays] for run in before]
        is_array = all(isinstance(run[name], np.ndarray | np.generic) for run in runs)
        if (
            not is_array
            or not all(_is_short(np.asarray(run[name])) for run in runs)
            or _is_undefined(start, starts, operands)
        ):
            return False
        self.program.lines += lines if alias != "a" else lines[::2]
        self.program.results |= dict.fromkeys([name, f"{name}_"][: 1 + (alias != "a")])
        self._arrays.append(name)
        return True


def _is_short(values):
    return values.dtype.kind != "f" or bool(np.all((abs(values) < 64) & (values * 16 == np.round(values * 16))))


def _slack(expression, operands):
    """The size of what may cancel."""
    sizes = [abs(each.astype(float))[np.isfinite(each)].sum() for each in operands]
    if re.search(r"@|dot|einsum|var\(", expression):
        return max(sizes, default=0) ** 2
    return (
        max(sizes, default=0) if re.search("sum|mean|std|trace|reduce|linspace|bincount|logaddexp", expression) else 0
    )


def _is_undefined(expression, values, operands):
    """NumPy leaves open what a float becomes in an integer type that cannot hold it, and the sign of some zeros."""
    if re.search(r"astype|full_like|pad|sum\(-1, |round", expression) and values[0].dtype.kind in "iu":
        low = 0 if values[0].dtype.kind == "u" else -127
        floats = [each for each in itertools.chain(*operands) if each.dtype.kind == "f" or "round" in expression]
        if re.search("full_like|pad", expression):
            return not re.search(r"[ =](s|[012]|True|0\.5|a\.size)\)$", expression) or (low == 0 and "s)" in expression)
        return not all(np.all((each >= low) & (each <= 120)) for each in floats)
    has_zeros = any(each.dtype.kind == "f" and not each.all() for each in itertools.chain(*operands))
    sees_the_sign = re.search(r"copysign|signbit|arctan2|reciprocal|power|/|\*\*", expression)
    return bool(has_zeros and sees_the_sign and re.search(r"\bv\d", expression))


def write(seed, number):
    writer = Writer(seed, number)
    with contextlib.suppress(StopIteration), quietly():
        for _ in range(40):
            if writer.add_a_line() and len(writer.program.results) >= 4:
                break
    return writer.program
