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
from kernelgen._core.dtype import INT64, UINT8, UINT16, DType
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
_BITWISE = ("bit_or", "bit_xor", "bit_and")
_NARROW = (UINT8, UINT16)

Text = tuple[str, int]


@dataclass
class Uses:
    """What a source needs its prelude to provide. Dictionaries, to keep the order of first use."""

    types: dict[DType, None] = field(default_factory=dict)
    vector_accesses: dict[DType, None] = field(default_factory=dict)
    atomics: dict[DType, None] = field(default_factory=dict)
    streamed: dict[DType, None] = field(default_factory=dict)
    has_permutes: bool = False
    # Whether each kind is strided, and whether it is in a team.
    parallel_loops: dict[tuple[bool, bool], None] = field(default_factory=dict)
    has_borrowed_arrays: bool = False
    instructions: dict[str, None] = field(default_factory=dict)
    # Of vectors: the result's type, and the operand's.
    conversions: dict[tuple[DType, DType], None] = field(default_factory=dict)
    # By name and type, with the types of their operands.
    builtins: dict[tuple[str, DType], list[DType]] = field(default_factory=dict)


def _is_small(node: Expr) -> bool:
    return isinstance(node, Const) and (node.dtype.kind == "int" or node.dtype in _NARROW) and 0 <= node.value < 2**31


class ExpressionPrinter:
    def __init__(self, dialect: Dialect, names: Names, imports: Sequence[str], alignment: Alignment | None) -> None:
        self._dialect, self._names, self._imports, self._alignment = dialect, names, imports, alignment
        self.uses = Uses()
        # Of the statement that is being printed: the text of each node, and the nodes that have been given variables.
        self._texts: dict[Expr, Text] = {}
        self._named: set[Expr] = set()

    def __call__(self, expr: Expr) -> str:
        return self._print(expr)[0]

    def bound(self, expr: Expr) -> str:
        """As an index, or an end of a loop."""
        return str(int_value(expr)) if _is_small(expr) else self._operand(self._print(expr), _PRECEDENCE["add"])

    def forget(self) -> None:
        """What a statement has named may be out of date in the next."""
        self._texts, self._named = {}, set()

    def target(self, element: Load) -> str:
        """Never the variable that holds its old value."""
        for part in (element, *element.args):
            self._print(part)
        return self._node(element, self._texts)[0]

    def rename(self, part: Expr, name: str) -> None:
        """From here on, the statement has this variable in place of the part."""
        stale = {part}
        for node in list(self._texts):  # operands come first
            if node not in self._named and not stale.isdisjoint(node.args):
                stale.add(node)
                del self._texts[node]
        self._texts[part] = name, _ATOM
        self._named.add(part)

    def is_aligned(self, access: Load) -> bool:
        """Whether a vector's access gains from being spelled as aligned, and is. Notes its use."""
        self.uses.vector_accesses[access.dtype] = None
        return self._alignment is not None and self._alignment.holds(access)

    def _print(self, expr: Expr) -> Text:
        texts = self._texts
        for node in postorder([expr], texts.__contains__):
            if is_op(node, "ramp"):  # it only says that a vector is loaded from its base
                texts[node] = self._loose(node.args[0])
            else:
                self.uses.types[node.dtype] = None
                texts[node] = self._node(node, texts)
        return texts[expr]

    def _loose(self, node: Expr) -> Text:
        """Where C would widen it anyway, a small constant needs no suffix."""
        return (str(int_value(node)), _ATOM) if _is_small(node) else self._texts[node]

    def _beside(self, node: Expr, other: Expr, operation: str) -> Text:
        """An operand, as it is written beside the other one."""
        if operation in _BITWISE and (int_value(node) or 0) > 9:
            return self._constant(node, is_mask=True)
        # A builtin's or an extern's result may be narrower than its type says, and Mesa widens an int wrongly.
        is_widened = other.is_pure and other.dtype == INT64 and not isinstance(other, Const)
        return self._loose(node) if is_widened and not self._dialect.casts_are_calls else self._texts[node]

    def _operand(self, text: Text, least: int) -> str:
        return text[0] if text[1] >= least else str(self._dialect.brackets(text[0]))

    def _node(self, node: Expr, texts: dict[Expr, Text]) -> Text:
        is_access = isinstance(node, Load | Address)
        dialect, args = self._dialect, [(self._loose(arg) if is_access else texts[arg])[0] for arg in node.args]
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
        is_chain = is_op(left, node.name) and node.name in ("and", "or", *_BITWISE)
        least = level if is_chain else _OPERAND_LEVEL.get(node.name, level)
        operands = (
            self._operand(texts[left] if node.name in ("shl", "shr") else self._beside(left, right, node.name), least),
            self._operand(self._beside(right, left, node.name), _OPERAND_LEVEL.get(node.name, level + 1)),
        )
        return self._dialect.infix(node.name, *operands), level

    def _other(self, node: Op, texts: dict[Expr, Text], args: list[str]) -> Text:
        dialect, dtype, first = self._dialect, node.dtype, node.args[0]
        match node.name:
            case "neg" | "not" | "bit_not":
                return dialect.prefix(node.name, self._operand(texts[first], _ATOM)), _PREFIX
            case "shuffle" | "shuffle_down" if isinstance(first, Const):
                args[0] = self._constant(first, is_mask=True)[0]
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
                return dialect.broadcast(dtype, self._loose(first)[0]), _PREFIX
            case "pack":
                return dialect.pack(dtype, args), _PREFIX
            case "permute":
                self.uses.has_permutes = True
                return dialect.permute(dtype, args[:2], [self._loose(arg)[0] for arg in node.args[2:]]), _ATOM
            case "lane":
                return dialect.lane(
                    self._operand(texts[first], _ATOM), int_value(node.args[1]), first.dtype.lanes
                ), _ATOM
        self.uses.builtins[node.name, dtype] = [arg.dtype for arg in node.args]
        return dialect.builtin(node.name, dtype, args), _ATOM

    def _constant(self, node: Expr, is_mask: bool = False) -> Text:
        assert isinstance(node, Const)
        dialect, dtype, value = self._dialect, node.dtype, node.value
        if dtype.is_bool:
            return dialect.boolean(value), _ATOM
        if dtype.is_integer:
            if value == dtype.limits[0] < -(2**30):  # its magnitude does not fit, so it has no literal
                halves = dialect.integer(value + 1, dtype), dialect.integer(1, dtype)
                return dialect.infix("sub", *halves), _PRECEDENCE["sub"]
            # A large unsigned number that is not round is a pattern of bits.
            is_pattern = is_mask or (dtype.kind == "uint" and value >= 2**16 and value % 1000 != 0)
            text = dialect.integer(hex(int(value)) if is_pattern else value, dtype)
            return text, _PREFIX if value < 0 or dtype.bits < 32 else _ATOM
        if math.isnan(value):  # by its bits, since the NAN of a header need not be NumPy's
            self.uses.types[bits := DType("uint", dtype.bits)] = None
            pattern = int.from_bytes(struct.pack("<f" if dtype.bits == 32 else "<d", value), "little")
            return dialect.reinterpret(dtype, bits, dialect.integer(hex(pattern), bits)), _PREFIX
        digits = repr(abs(value)) if dtype.bits == 64 else str(np.float32(abs(value)))
        text = dialect.infinity(dtype) if math.isinf(value) else dialect.real(digits, dtype)
        return (dialect.prefix("neg", text), _PREFIX) if math.copysign(1, value) < 0 else (text, _ATOM)
