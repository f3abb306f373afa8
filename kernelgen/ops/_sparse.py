"""What a jitted function has in place of a matrix of SciPy's that is stored by compressed rows or columns."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from kernelgen import te
from kernelgen._language.tensor import context
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _creation, _scatters, _sorting
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import is_scalar
from kernelgen.ops._products import sum_of_products
from kernelgen.ops._sizes import shape_of


def fields_of(value: Any) -> tuple[Any, ...]:
    """Those of the stand-in for a value. None at all, unless it is such a matrix."""
    cls = type(value)
    if not (cls.__module__.startswith("scipy.sparse.") and cls.__name__[:4] in ("csr_", "csc_") and value.ndim == 2):
        return ()
    return value.data, value.indices, value.indptr, value.shape, value.format, cls.__name__.endswith("array")


@dataclasses.dataclass(frozen=True, eq=False)
class CompressedMatrix:
    """Its fields are SciPy's. For one of SciPy's older matrices, `*` is the matrix product."""

    data: Any
    indices: Any
    indptr: Any
    shape: tuple[int, int]
    format: str
    is_array: bool

    ndim = 2
    # Makes NumPy's arrays leave `x @ matrix` to us.
    __array_ufunc__ = None

    @classmethod
    def _make(cls, fields: Sequence[Any]) -> CompressedMatrix:
        return cls(*fields)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance` and `issparse`."""
        name = f"{self.format}_{'array' if self.is_array else 'matrix'}"
        return getattr(sys.modules["scipy.sparse"], name) if context.is_asked_by_traced_code() else type(self)

    def _with(self, **fields: Any) -> CompressedMatrix:
        return CompressedMatrix(**vars(self) | fields)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def nnz(self) -> Any:
        return self.data.size

    @property
    def T(self) -> CompressedMatrix:
        return self._with(shape=self.shape[::-1], format="csc" if self.format == "csr" else "csr")

    def transpose(self) -> CompressedMatrix:
        return self.T

    def conj(self) -> CompressedMatrix:
        return self._with(data=self.data.conj())

    def _lines(self) -> Any:
        """The row of each entry, or its column."""
        return _sorting.searchsorted(self.indptr, _creation.arange(self.nnz, dtype=self.indptr.dtype), "right") - 1

    def _along_line(self, line: Any) -> Any:
        return te.reduce_axis((self.indptr(line), self.indptr(line + 1)), "entry")

    def __matmul__(self, other: object) -> Tensor:
        call = OpCall("matmul")
        x = call.tensor(other)
        if x.ndim not in (1, 2):
            call.refuse("A sparse matrix multiplies a dense vector or matrix.")
        call.agree(self.shape[1], shape_of(x)[0], "The sizes that are summed over")
        shape, dtype = (self.shape[0], *shape_of(x)[1:]), types.common(types.type_of(self.data), types.type_of(x))
        if self.format == "csc":
            terms = self.data[(..., *[None] * (x.ndim - 1))] * call.unchanged(x)[self._lines()]
            return _scatters.scatter_add(_creation.zeros(shape, dtype), (self.indices,), terms)

        def element(row: Any, *column: Any) -> Any:
            k = self._along_line(row)
            return sum_of_products([self.data(k), x(self.indices(k), *column)], [k], dtype)

        return call.compute(shape, element)

    def __rmatmul__(self, other: object) -> Any:
        return (self.T @ OpCall("matmul").tensor(other).T).T

    dot = __matmul__

    def __mul__(self, other: object) -> Any:
        if is_scalar(other):
            return self._with(data=self.data * other)
        return self._refuse("* with an array") if self.is_array else self @ other

    def __rmul__(self, other: object) -> Any:
        return self * other if is_scalar(other) or self.is_array else self.__rmatmul__(other)

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other) if is_scalar(other) else self._refuse("/ by an array")

    def __neg__(self) -> Any:
        return self * -1

    def diagonal(self) -> Tensor:
        def element(i: Any) -> Any:
            k = self._along_line(i)
            return sum_of_products([self.data(k)], [k], types.type_of(self.data), self.indices(k) == i)

        return OpCall("diagonal").compute([min(self.shape)], element)

    def _refuse(self, what: str) -> NoReturn:
        remedy = "It has @, .T, .diagonal(), products with numbers, and its three arrays. Do the rest before the call."
        OpCall("a sparse matrix").refuse(f"In a jitted function, a sparse matrix has no {what}.", remedy)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        self._refuse(f".{attribute}")

    def __getitem__(self, other: object) -> NoReturn:
        self._refuse("indices, sums or comparisons")

    __add__ = __radd__ = __sub__ = __rsub__ = __eq__ = __ne__ = __getitem__
    __hash__ = object.__hash__
