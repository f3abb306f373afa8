"""Prints expressions. This owns brackets and the order of visits; the dialect owns every spelling."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kernelgen._compiler.emit.alignment import Alignment
from kernelgen._compiler.emit.dialect import Dialect
from kernelgen._compiler.emit.names import Names
from kernelgen._core.dtype import DType
from kernelgen._core.ir.expr import Address, Const, Expr, Extern, HelperCall, Load, Op, Var, int_value, is_op
from kernelgen._core.ir.instructions import Instruction
from kernelgen._core.ir.walk import postorder

_LEVELS = (
    *("select", "or", "and", "bit_or", "bit_xor", "bit_and"),
    *("eq ne", "lt le gt ge", "shl shr", "add sub", "mul div truncdiv truncmod"),
)
_PRECEDENCE = {name: level for level, names in enumerate(_LEVELS) for name in names.split()}
_PREFIX, _ATOM = len(_LEVELS), len(_LEVELS) + 1
# People do not remember how these bind, and compilers warn about it, so their operands get brackets.
_OPERAND_LEVEL = dict.fromkeys(("bit_or", "bit_xor", "bit_and", "shl", "shr"), _PREFIX)
_OPERAND_LEVEL |= dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _PRECEDENCE["add"])
_OPERAND_LEVEL |= dict.fromkeys(("and", "or"), _PRECEDENCE["eq"])

Text = tuple[str, int]


@dataclass
class Uses:
    """What a source needs its prelude to provide. Dictionaries, to keep the order of first use."""

    types: dict[DType, None] = field(default_factory=dict)
    vector_accesses: dict[DType, None] = field(default_factory=dict)
    atomics: dict[DType, None] = field(default_factory=dict)
    streamed: dict[DType, None] = field(default_factory=dict)
    has_permutes: bool = False
    has_parallel_loops: bool = False
    has_borrowed_arrays: bool = False
    instructions: dict[str, None] = field(default_factory=dict)
    # Of vectors: the result's type, and the operand's.
    conversions: dict[tuple[DType, DType], None] = field(default_factory=dict)
    # By name and type, with the types of their operands.
    builtins: dict[tuple[str, DType], list[DType]] = field(default_factory=dict)


class ExpressionPrinter:
    def __init__(self, dialect: Dialect, names: Names, imports: Sequence[str], alignment: Alignment | None) -> None:
        self._dialect, self._names, self._imports, self._alignment = dialect, names, imports, alignment
        self.uses = Uses()

    def __call__(self, expr: Expr) -> str:
        return self._print(expr)[0]

    def bound(self, expr: Expr) -> str:
        """As the right side of a comparison."""
        return self._operand(self._print(expr), _PRECEDENCE["add"])

    def is_aligned(self, access: Load) -> bool:
        """Whether a vector's access gains from being spelled as aligned, and is. Notes its use."""
        self.uses.vector_accesses[access.dtype] = None
        return self._alignment is not None and self._alignment.holds(access)

    def _print(self, expr: Expr) -> Text:
        texts: dict[Expr, Text] = {}
        for node in postorder([expr]):
            if is_op(node, "ramp"):  # it only says that a vector is loaded from its base
                texts[node] = texts[node.args[0]]
            else:
                self.uses.types[node.dtype] = None
                texts[node] = self._node(node, texts)
        return texts[expr]

    def _operand(self, text: Text, least: int) -> str:
        return text[0] if text[1] >= least else str(self._dialect.brackets(text[0]))

    def _node(self, node: Expr, texts: dict[Expr, Text]) -> Text:
        dialect, args = self._dialect, [texts[arg][0] for arg in node.args]
        match node:
            case Const():
                return self._constant(node)
            case Var():
                return self._names[node], _ATOM
            case HelperCall():
                return dialect.call(self._names[node.function], args), _ATOM
            case Instruction():
                self.uses.instructions[node.name] = None
                return dialect.call(node.name, args), _ATOM
            case Extern():
                return dialect.extern(node.name, args, any(node.name in text for text in self._imports)), _ATOM
            case Address():
                return dialect.address(dialect.element(self._names[node.buffer], args[0], node.buffer.scope)), _PREFIX
            case Load() if not node.args:
                return self._names[node.buffer], _ATOM
            case Load() if node.dtype.lanes == 1:
                return dialect.element(self._names[node.buffer], args[0], node.buffer.scope), _ATOM
            case Load():
                load = dialect.aligned_load if self.is_aligned(node) else dialect.vector_load
                return load(node.dtype, self._names[node.buffer], args[0], node.buffer.scope), _PREFIX
        assert isinstance(node, Op)
        return self._operator(node, texts) if node.name in _PRECEDENCE else self._other(node, texts, args)

    def _operator(self, node: Op, texts: dict[Expr, Text]) -> Text:
        level = _PRECEDENCE[node.name]
        if node.name == "select":
            condition, then = (self._operand(texts[arg], level + 1) for arg in node.args[:2])
            return self._dialect.choice(node.dtype, condition, then, texts[node.args[2]][0]), level
        left, right = node.args
        # An operator widens a scalar by itself.
        if node.dtype.bits >= 32 and is_op(right, "broadcast"):
            right = right.args[0]
        elif node.dtype.bits >= 32 and is_op(left, "broadcast") and node.name not in ("shl", "shr"):
            left = left.args[0]
        is_chain = is_op(left, node.name) and node.name in ("and", "or", "bit_or", "bit_xor", "bit_and")
        least = level if is_chain else _OPERAND_LEVEL.get(node.name, level)
        operands = (
            self._operand(texts[left], least),
            self._operand(texts[right], _OPERAND_LEVEL.get(node.name, level + 1)),
        )
        return self._dialect.infix(node.name, *operands), level

    def _other(self, node: Op, texts: dict[Expr, Text], args: list[str]) -> Text:
        dialect, dtype, first = self._dialect, node.dtype, node.args[0]
        match node.name:
            case "neg" | "not" | "bit_not":
                return dialect.prefix(node.name, self._operand(texts[first], _ATOM)), _PREFIX
            case "cast" if dtype.lanes == 1:
                operand = self._operand(texts[first], 0 if dialect.casts_are_calls else _PREFIX)
                return dialect.cast_from(dtype, first.dtype, operand), _PREFIX
            case "cast":
                self.uses.conversions[dtype, first.dtype] = None
                return dialect.convert(dtype, first.dtype, args[0]), _ATOM
            case "reinterpret":
                return dialect.reinterpret(dtype, first.dtype, args[0]), _PREFIX
            case "broadcast":
                self.uses.builtins["broadcast", dtype] = [first.dtype]
                return dialect.broadcast(dtype, args[0]), _PREFIX
            case "pack":
                return dialect.pack(dtype, args), _PREFIX
            case "permute":
                self.uses.has_permutes = True
                return dialect.permute(dtype, args[:2], args[2:]), _ATOM
            case "lane":
                return dialect.lane(
                    self._operand(texts[first], _ATOM), int_value(node.args[1]), first.dtype.lanes
                ), _ATOM
        self.uses.builtins[node.name, dtype] = [arg.dtype for arg in node.args]
        return dialect.builtin(node.name, dtype, args), _ATOM

    def _constant(self, node: Const) -> Text:
        dialect, dtype, value = self._dialect, node.dtype, node.value
        if dtype.is_bool:
            return dialect.boolean(value), _ATOM
        if dtype.is_integer:
            if value == dtype.limits[0] < -(2**30):  # its magnitude does not fit, so it has no literal
                return dialect.infix("sub", dialect.integer(value + 1, dtype), dialect.integer(1, dtype)), _PRECEDENCE[
                    "sub"
                ]
            return dialect.integer(value, dtype), _PREFIX if value < 0 or dtype.bits < 32 else _ATOM
        if math.isnan(value):  # by its bits, since the NAN of a header need not be NumPy's
            self.uses.types[bits := DType("uint", dtype.bits)] = None
            pattern = int.from_bytes(struct.pack("<f" if dtype.bits == 32 else "<d", value), "little")
            return dialect.reinterpret(dtype, bits, dialect.integer(hex(pattern), bits)), _PREFIX
        digits = repr(abs(value)) if dtype.bits == 64 else str(np.float32(abs(value)))
        text = dialect.infinity(dtype) if math.isinf(value) else dialect.real(digits, dtype)
        return (dialect.prefix("neg", text), _PREFIX) if math.copysign(1, value) < 0 else (text, _ATOM)
