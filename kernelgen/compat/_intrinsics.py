"""Intrinsics that a program calls by name, and those that it defines with a rule."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgen import te, tir
from kernelgen._core.origin import user_origin
from kernelgen.compat._adapt import instance_of, old_class
from kernelgen.compat._hardware import todays
from kernelgen.compat._left_out import explain
from kernelgen.errors import DefinitionError
from kernelgen.target import Target

CallEffectKind = enum.IntEnum("CallEffectKind", "ExprAnnotation Pure ReadState UpdateState Opaque", start=0)


@dataclass(frozen=True)
class Op:
    name: str

    @classmethod
    def get(cls, op_name: str) -> Op:
        return cls(op_name)


@dataclass(frozen=True)
class _Use:
    """What a rule is given."""

    dtype: str
    name: str
    args: Sequence[Any]

    @property
    def op(self) -> Op:
        return Op(f"tir.{self.name}")


Rule = Callable[[_Use], Any]
# By the intrinsic's name, and then by the kind of target.
_rules: dict[str, dict[str, Rule]] = {}


def register_intrin_lowering(op_name: str, target: str, *, f: Rule | None = None, level: int = 10) -> Any:
    name = op_name.removeprefix("tir.")

    def register(rule: Rule) -> Rule:
        if name in te.__all__:
            origin = user_origin(f"the rule for {op_name}")
            origin.warn(f"{name} means the same on every target, so this is ignored.", "Use tir.call_pure_extern.")
        else:
            _rules.setdefault(name, {})[todays(target)] = rule
        return rule

    return register if f is None else register(f)


def register_intrin_rule(target: str, intrin: str, f: Rule | None = None, override: bool = False) -> Any:
    return register_intrin_lowering(intrin, target, f=f)


def register_op_attr(op_name: str, attr_key: str, value: object = None, level: int = 10) -> Any:
    """An intrinsic needs no declaration here, so its attributes are ignored."""
    return value if value is not None else lambda function: function


def call_intrin(dtype: Any, func_name: str | Op, *args: Any) -> Any:
    spelling = func_name.name if isinstance(func_name, Op) else func_name
    name = spelling.removeprefix("tir.")
    if "llvm" in name:
        raise DefinitionError(explain(spelling))
    if name in ("call_extern", "call_pure_extern"):
        return tir.call_extern(dtype, *args)
    use = _Use(dtype, name, args)
    if name in _rules and (lowered := _rule_for(name)(use)) is not use:
        return lowered
    return tir.call_intrin(dtype, spelling, *args)


def _rule_for(name: str) -> Rule:
    """A definition knows no target, so the rule is chosen at the call, and not at the build."""
    rules, target = _rules[name], Target.current()
    if target and (rule := rules.get(target.kind.name, rules.get("default"))):
        return rule
    if target or len(set(rules.values())) > 1:
        raise DefinitionError(f"{name} has rules for {', '.join(rules)}. Call it inside `with Target(...)` for one.")
    return next(iter(rules.values()))


# The oldest form takes one of these kinds after `args`.
_CALL_KINDS = {"Extern": 0, "PureExtern": 2, "Intrinsic": 4, "PureIntrinsic": 5}


def _call(dtype: Any, op: Any, args: Sequence[Any], call_type: int | None = None, *unused: object) -> Any:
    is_extern = call_type in (_CALL_KINDS["Extern"], _CALL_KINDS["PureExtern"])
    return (tir.call_extern if is_extern else call_intrin)(dtype, op, *args)


Call = old_class("Call", _call, instance_of(_Use), **_CALL_KINDS)
