"""Expressions that have no meaning are refused as they are written."""

import pickle
import re
import time
import traceback

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te, tir
from tests.language.errors.messages import refused

A, Bytes = te.placeholder((8, 8), name="A"), te.placeholder((8,), "int8", name="bytes")
Vectors = te.placeholder((8,), "float32x4", name="vectors")
n, x, k = te.var("n"), te.var("x", "float32"), te.reduce_axis((0, 8), name="k")


def body(function):
    return lambda: te.compute((8,), function, name="B")


def reducer(combine, identity=lambda dtype: 0):
    return lambda: te.comm_reducer(combine, identity, name="fold")(A[0, k], axis=k)


MISTAKES = {
    "slash": (body(lambda i: Bytes[i] / 2), 'Use // to round down, or .astype("float32") on an operand'),
    "slash's operands": (lambda: n / 2, "`n / 2` is ambiguous, as it divides two integers (int32)."),
    "float literal's bits": (lambda: n & 1.5, "`&` needs integers, but 1.5 is a float."),
    "bits of both signs": (lambda: n | te.var("u", "uint64"), "`|` needs one integer type, and none holds both"),
    "no function": (body(None), "B has 1 dimension, so it needs a function of 1 index, not None."),
    "text for a size": (lambda: te.placeholder("8", name="P"), "A size of P must be an integer, not '8'."),
    "huge size": (lambda: te.placeholder(2**63, name="P"), "cannot be a size of P: it needs more than 63 bits."),
    "array for a number": (lambda: te.exp(np.ones((9, 9))), "not a NumPy array of the shape (9, 9)."),
    "schedule for a number": (lambda: te.exp(te.create_schedule(A)), "or an expression, not a Schedule."),
    "array for an input": (lambda: te.extern(8, [np.ones(8)], print), "tensors, not a NumPy array of the shape (8,)."),
    "computed state": (lambda: te.scan(A, A, A + 1), "The state is ComputeOp('add'), and the update PlaceholderOp("),
    "class for a dtype": (lambda: te.placeholder(8, bytes), "'bytes' is not a dtype."),
    "negative tiling": (lambda: kg.ops.tile(A, -1), "A number of repetitions must be at least 0, not -1."),
    "negative repeats": (lambda: kg.ops.repeat(A, -2), "A number of repetitions must be at least 0, not -2."),
    "large literal": (lambda: Bytes[0] + 200, "200 does not fit int8, which holds the integers from -128 to 127. Use"),
    "negative literal": (lambda: te.const(-1, "uint32"), "-1 does not fit uint32"),
    "negated bool": (lambda: -(x > 0), "`x > 0.0` is a bool, which cannot be negated with `-`. Use `~`"),
    "shifted float": (lambda: x << 1, "`<<` needs integers, but x is float32."),
    "inverted float": (lambda: ~x, "`~` needs integers, but x is float32."),
    "bits of a float": (lambda: te.popcount(x), "popcount needs an integer, not float32."),
    "reinterpret": (
        lambda: te.reinterpret("int16", x),
        "float32 cannot be reinterpreted as int16: use real numbers of",
    ),
    "python if": (body(lambda i: 1 if A[i, 0] > 0 else 0), "which is known only when the kernel runs. Use te.if_then"),
    "python max": (body(lambda i: max(i, 3)), "Python's if, and, or, not, min and max cannot test"),
    "python int": (lambda: int(n), "n is known only when the kernel runs, so it is not a Python number."),
    "not a number": (lambda: te.exp("1"), "Expected a number or an expression, not '1'."),
    "unknown dtype": (lambda: te.placeholder((1,), "float8"), "'float8' is not a dtype. Use one of bool, int8,"),
    "too many lanes": (lambda: te.placeholder((1,), "int8x65"), "or a vector of up to 64 real ones"),
    "lanes disagree": (lambda: Vectors[0] + te.const(1, "float32x2"), "float32x2 and float32x4 have different numbers"),
    "vector variable": (lambda: te.var("v", "int32x4"), "A variable is a scalar, but v is declared int32x4."),
    "vector of vectors": (lambda: tir.Broadcast(Vectors[0], 2), "from 1 to 64 scalar lanes, not 2 of float32x4."),
    "float ramp": (lambda: tir.Ramp(x, 1, 4), "A ramp needs integers, not float32."),
    "vector index": (lambda: Vectors[tir.Ramp(0, 1, 4)], "vectors holds vectors, so its indices must be scalars."),
    "negative size": (lambda: te.placeholder((-1,), name="B"), "-1 cannot be a size of B: it is negative"),
    "fractional size": (lambda: te.placeholder((2.5,), name="B"), "A size of B must be an integer, but 2.5 is"),
    "size from data": (lambda: te.placeholder((Bytes[0],), name="B"), "A size of B may use numbers and te.var only"),
    "wrong arity": (body(lambda i, j: 0), "so it needs a function of 1 index, not a function of (i, j)."),
    "no result": (body(lambda i: None), "The function that computes B returns nothing."),
    "too few indices": (body(lambda i: A[i] + 1), "A has 2 dimensions, but is read with 1 index, in A[i]."),
    "too many indices": (lambda: A[0, 0, 0], "A has 2 dimensions, but is read with 3 indices, in A[0, 0, 0]."),
    "slice": (lambda: A(0, slice(None)), "A is read one element at a time: give an index for each dimension."),
    "float index": (lambda: A[0, x], "An index of A must be an integer, but x is float32."),
    "whole tensor": (body(lambda i: te.if_then_else(i > 0, A, 0)), "A is a whole tensor. Read one element of it"),
    "bare range": (lambda: te.reduce_axis(8), "The range of an axis is a pair (start, stop), not 8."),
    "no axis": (lambda: te.sum(A[0, k]), "te.sum needs axis=, a te.reduce_axis or a list of them."),
    "position as axis": (lambda: te.sum(A[0, k], axis=0), "0 cannot be reduced over. Make the axis with te.reduce"),
    "output axis": (
        body(lambda i: te.sum(A[i, 0], axis=[i])),
        "i cannot be reduced over. Make the axis with te.reduce",
    ),
    "repeated axis": (lambda: te.sum(A[0, k], axis=[k, k]), "The axis k is listed twice in one reduction."),
    "vector where": (lambda: te.sum(x, axis=k, where=Vectors[k] > 0), "where= must be a scalar condition, not boolx4."),
    "nested reduction": (body(lambda i: te.sum(A[i, k], axis=k) + 1), "Give it a te.compute of its own"),
    "two reductions": (
        body(lambda i: (te.sum(A[i, k], axis=k), te.max(A[i, k], axis=k))),
        "The outputs of B must be all the results of one reduction, in order. Reduce a tuple with te.comm_reducer",
    ),
    "reducer of one": (reducer(lambda a: a), "The combining function of a reducer takes two arguments."),
    "reducer that reads": (reducer(lambda a, b: a + b * A[0, 0]), "fold may use its operands and scalars, but no"),
    "reducer's count": (reducer(lambda a, b: (a, b)), "fold reduces 1 value, but the combining function gives 2."),
}


@pytest.mark.parametrize(("mistake", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(kg.DefinitionError, match=re.escape(message)):
        mistake()


def test_an_axis_that_indexes_a_numpy_array():
    with pytest.raises(kg.DefinitionError, match="A NumPy array takes only numbers as indices, and not axes"):
        body(lambda i: np.ones(8)[i])()


def test_a_jitted_function_names_the_element_that_it_cannot_convert():
    with pytest.raises(kg.DefinitionError, match=r":\d+: a\[1\]\n  A tensor's values are known only"):
        kg.jit(lambda a: time.sleep(a[1]), "c")(np.ones(2, int))


def test_a_jitted_function_is_blamed_without_the_frames_of_the_tracer():
    def product(a):
        return a @ a

    with pytest.raises(kg.DefinitionError, match="must be equal, but are 3 and 2") as caught:
        kg.jit(product, "c")(np.ones((2, 3)))
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][1:] == ["product"]


def test_an_error_goes_by_its_public_class():
    with pytest.raises(TypeError) as caught:
        int(n)
    message = "n is known only when the kernel runs, so it is not a Python number."
    assert traceback.format_exception_only(caught.value) == [f"kernelgen.errors.DefinitionError: {message}\n"]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (kg.DefinitionError, message)


def test_a_reduction_axis_that_nothing_reduces():
    with refused(
        "B",
        "k is neither an index of B nor an axis that it reduces over.",
        "To reduce over it, use te.sum(..., axis=k).",
        error=kg.DefinitionError,
    ):
        te.compute((8,), lambda i: A[i, k], name="B")  # blamed


def test_a_reduction_axis_in_its_own_start():
    with refused(
        "B",
        "k is being reduced over, so it has no value in init= or in the range of another axis.",
        "Use where= to leave points out of a reduction.",
        error=kg.DefinitionError,
    ):
        te.compute((8,), lambda i: te.sum(A[i, k], axis=k, init=A[0, k]), name="B")  # blamed


def test_a_size_that_a_call_makes_negative(target, device):
    Input = te.placeholder((n,), name="input")
    Inner = te.compute((n - 2,), lambda i: Input[i + 1], name="inner")  # blamed
    s = te.create_schedule(Inner.op)
    s[Inner].parallel(Inner.op.axis[0])
    with refused("inner has the size n - 2, which in this call is -1.", error=kg.ArgumentError):
        kg.build(s, [Input], target)(kg.nd.empty((1,), "float32", device))


def test_braces_in_a_name_stay_text_in_an_operators_rule():
    n, m = te.var("{rows}"), te.var("m}")
    A = te.placeholder((n, 2), name="A")
    assert kg.ops.reshape(A, (m, n)).shape == (m, n)
    with pytest.raises(kg.DefinitionError, match=r"do not fit the shape \(\{rows\}\*2 \+ 1,\)"):
        kg.ops.reshape(A, n * 2 + 1)


def test_memory_cannot_be_iterated_over():
    for memory in (kg.tir.decl_buffer((4,)), kg.tir.ir_builder.create().allocate("int32", 4)):
        with pytest.raises(TypeError, match="not iterable"):
            iter(memory)
