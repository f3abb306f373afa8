"""Functions, and modules of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kernelgen._core.origin import user_origin
from kernelgen._runtime.devices.ndarray import HostArray
from kernelgen.errors import ArgumentError, DefinitionError
from kernelgen.graph._ir.expr import Attrs, Constant, Expr, Var, expression, host_array, typed
from kernelgen.graph._ir.parameters import converted
from kernelgen.graph._ir.printer import format_function
from kernelgen.graph._ir.types import FuncType, TensorType, Type
from kernelgen.graph._ir.walk import substitute, variables


class Function:
    """Calling it with expressions gives its body for those."""

    def __init__(
        self,
        params: Iterable[Var],
        body: Any,
        ret_type: Type | None = None,
        type_params: object = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self._origin = user_origin("Function")
        self.params = [params] if isinstance(params, Var) else list(params)
        self.body, self.attrs = expression(body, "A function's body"), Attrs(attrs or {})
        self._declared = ret_type
        if not all(isinstance(param, Var) for param in self.params) or len(set(self.params)) < len(self.params):
            raise DefinitionError(self._origin.explain("A function's parameters are distinct variables."))
        if None not in (ret_type, self.body._type) and ret_type != self.body._type:
            raise DefinitionError(self._origin.explain(f"The body has the type {self.body._type}, not {ret_type}."))

    @property
    def ret_type(self) -> Any:
        """The type of its result."""
        return self.body.checked_type

    @property
    def checked_type(self) -> FuncType:
        """The types of its parameters and result."""
        return FuncType([param.checked_type for param in self.params], self.ret_type)

    def with_attr(self, key: str | Mapping[str, Any], value: object = None) -> Function:
        """A copy with one more attribute, or with those of a mapping."""
        added = {key: value} if isinstance(key, str) else key
        return Function(self.params, self.body, self._declared, attrs={**self.attrs, **added})

    def _with(self, body: Expr, params: Iterable[Var] | None = None) -> Function:
        made = Function(self.params if params is None else params, body, attrs=self.attrs)
        made._origin = self._origin
        return made

    def _checked(self) -> Function:
        """With every type known, and no variable but its parameters."""
        if stray := free_vars(self):
            rule = f"The function uses {', '.join(v.name_hint for v in stray[:8])}, which it has no parameter for."
            raise DefinitionError(self._origin.explain(rule, "graph.free_vars(body) lists all that it needs."))
        body = typed(self.body)
        for param in self.params:
            typed(param)
        if self._declared not in (None, body._type):
            raise DefinitionError(self._origin.explain(f"The body has the type {body._type}, not {self._declared}."))
        return self._with(body)

    def __call__(self, *args: Expr) -> Expr:
        origin = user_origin("call")
        if len(args) != len(self.params):
            raise DefinitionError(origin.explain(f"The function takes {len(self.params)} arguments, not {len(args)}."))
        values: dict[Expr, Expr] = {p: expression(a, "An argument") for p, a in zip(self.params, args, strict=True)}
        for param in self.params:
            if not _suits(values[param]._type, param._type):
                raise DefinitionError(
                    origin.explain(f"{param.name_hint} is a {param._type}, not {values[param]._type}.")
                )
        return substitute(self.body, values)

    def astext(self, show_meta_data: bool = False) -> str:
        """The function as text."""
        return format_function("fn ", self.params, self.body)

    def __repr__(self) -> str:
        return self.astext()


def _suits(given: Type | None, wanted: Type | None) -> bool:
    if not isinstance(given, TensorType) or not isinstance(wanted, TensorType):
        return given is None or wanted is None or given == wanted
    sizes = zip(given.shape, wanted.shape, strict=False)
    is_alike = all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int))
    return is_alike and (given.ndim, given.dtype) == (wanted.ndim, wanted.dtype)


def free_vars(expr: Expr | Function) -> list[Var]:
    """The variables that an expression uses, in order of first use. For a function, less its parameters."""
    if isinstance(expr, Function):
        own = set(expr.params)
        return [variable for variable in variables(expr.body) if variable not in own]
    return variables(expression(expr, "The argument"))


def as_function(value: object) -> Function:
    """A module's main function, a function itself, or that of an expression's variables."""
    if isinstance(value, IRModule | Function):
        return value["main"] if isinstance(value, IRModule) else value
    body = expression(value, "A model")
    return Function(variables(body), body)


class IRModule:
    """Functions by name. A model is the one named "main"."""

    def __init__(self, functions: Mapping[str, Any] | None = None) -> None:
        self.functions: dict[str, Function] = {}
        self.update(functions or {})

    @staticmethod
    def from_expr(expr: Expr | Function, functions: Mapping[str, Any] | None = None) -> IRModule:
        """A module whose "main" is a function, or an expression of its free variables."""
        return IRModule({**(functions or {}), "main": expr})

    def update(self, other: IRModule | Mapping[str, Any]) -> None:
        """Adds the functions of another module, in place of any with the same names."""
        for name, function in (other.functions if isinstance(other, IRModule) else other).items():
            self[name] = function

    def __getitem__(self, name: str) -> Function:
        if name not in self.functions:
            raise ArgumentError(f"The module has no function {name!r}. It has {list(self.functions)}.")
        return self.functions[name]

    def __setitem__(self, name: str, function: Expr | Function) -> None:
        self.functions[name] = as_function(function)

    def __contains__(self, name: str) -> bool:
        return name in self.functions

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def astext(self, show_meta_data: bool = False) -> str:
        """Every function as text."""
        return "\n\n".join(
            format_function(f"def @{name}", each.params, each.body) for name, each in self.functions.items()
        )

    def __repr__(self) -> str:
        return self.astext()


def bind_params_by_name(func: Function, params: Mapping[str, Any]) -> Function:
    """The function with a constant in place of each parameter that `params` names. Other names are ignored."""
    return bind_arrays(as_function(func), params, copies=True)


def bind_arrays(function: Function, params: Mapping[str, Any] | None, copies: bool) -> Function:
    return with_constants(function, arrays_for(function, params), copies)


def arrays_for(function: Function, params: Mapping[str, Any] | None) -> dict[Var, HostArray]:
    """The values that `params` has for a function's parameters, in their types."""
    origin = user_origin("params")
    if not isinstance(params, Mapping | None):
        raise ArgumentError(origin.explain(f"params maps names to arrays, which a {type(params).__name__} does not."))
    given = {key.name_hint if isinstance(key, Var) else key: value for key, value in (params or {}).items()}
    counts, arrays = Counter(param.name_hint for param in function.params), {}
    for param in (param for param in function.params if param.name_hint in given):
        name, wanted = param.name_hint, param._type
        if counts[name] > 1:
            raise ArgumentError(origin.explain(f"The function has {counts[name]} parameters named {name!r}."))
        array = host_array(given[name], f"The parameter {name!r}")
        if (dtype := wanted.dtype if isinstance(wanted, TensorType) else param._dtype) is not None:
            array = converted(array, dtype, f"{origin}: {name}")
        if not _suits(found := TensorType(array.shape, array.dtype), wanted):
            raise ArgumentError(origin.explain(f"{name} is a {wanted}, but its array is a {found}."))
        arrays[param] = array
    return arrays


def with_constants(function: Function, arrays: Mapping[Var, HostArray], copies: bool) -> Function:
    values: dict[Expr, Expr] = {v: Constant(a) if copies else Constant._sharing(a) for v, a in arrays.items()}
    rest = [param for param in function.params if param not in values]
    return function._with(substitute(function.body, values), rest) if values else function
