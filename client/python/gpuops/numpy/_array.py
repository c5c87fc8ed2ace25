"""The array: a value that assignment replaces, or a view of another array."""

from __future__ import annotations

import math
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from .._arrays import DLPACK_CPU, DeviceArray, Member, Named
from .._values import _from_object, _from_sequence, _kinds, is_sequence, refuse_mask
from . import _values
from ._arithmetic import apply, matmul
from ._device import Device, check_device, connection
from ._dtypes import DType, as_dtype
from ._graph import MAX_RANK
from ._indexing import Item, expanded, fitted, gather, scatter
from ._nodes import HOST_BYTES, TRACED, Node, leaf
from ._requests import evaluate
from ._shapes import (
    Shape,
    Strides,
    as_axes,
    contiguous_strides,
    integers,
    is_contiguous,
    reshaped_strides,
)
from ._values import Complex, Scalar, Value, cast, filled, from_host, parts, to_host
from ._views import Part, ReadOnly, Reshaping, Selection, Subscript, View, item_text, view_strides

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
# Slices of slices make one view, and so do reshapes. Past so many changes of kind, one is a copy.
MAX_NESTED_VIEWS = 32

# A write to part of an array replaces all of its value, so two at once would lose one.
_writing = threading.RLock()


def _unlock_in_child() -> None:
    global _writing
    _writing = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)

_SCALARS = (bool, int, float, complex)
_Operator = Callable[["Array", Any], "Array"]


def _operator(ufunc: np.ufunc, reflected: bool = False) -> _Operator:
    def method(self: Array, other: Any) -> Array:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        a, b = self._read(), operand(other)
        return Array(apply(ufunc, b, a) if reflected else apply(ufunc, a, b))

    return method


def _in_place(function: _Operator) -> _Operator:
    def method(self: Array, other: Any) -> Array:
        if (result := function(self, other)) is NotImplemented:
            return NotImplemented  # type: ignore[no-any-return]
        if result.shape != self.shape:
            raise ValueError(f"a result of shape {result.shape} cannot replace {self.shape}")
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(f"a result of {result.dtype} cannot be stored in {self.dtype}")
        self._write(cast(result._read(), self.dtype))
        return self

    return method


def _operators(ufunc: np.ufunc) -> tuple[_Operator, _Operator, _Operator]:
    return _operator(ufunc), _operator(ufunc, reflected=True), _in_place(_operator(ufunc))


def _method(name: str) -> Callable[..., Array]:
    """NumPy's method for a function. `np.sum(x)` calls it, with Nones for `dtype` and `out`."""

    def method(self: Array, axis: Any = None, **options: Any) -> Array:
        given = {key: option for key, option in options.items() if option is not None}
        result: Array = getattr(self.__array_namespace__(), name)(self, axis=axis, **given)
        return result

    return method


class Array:
    """An array whose operations wait until a value is needed. `asarray` and the like make one."""

    __slots__ = ("__weakref__", "_base", "_value", "_view")
    # So that `ndarray + Array` is computed here too.
    __array_priority__ = 100

    def __init__(self, value: Value) -> None:
        self._value = value
        self._base: Array | None = None

    _view: View

    def _read(self) -> Value:
        return self._value if self._base is None else self._view.read(self._base._read())

    def _write(self, values: Value) -> None:
        """Takes values of this dtype that broadcast to this shape."""
        with _writing:
            if self._base is None:
                self._value = _values.broadcast_to(values, self.shape)
            else:
                self._base._write(self._view.write(self._base._read(), values))

    def _bases(self) -> list[Array]:
        return [self] if self._base is None else [self, *self._base._bases()]

    def _is_traced(self) -> bool:
        if self._base is not None:
            return self._base._is_traced()
        return any(part.depth == TRACED for part in parts(self._value))

    def _viewed(self, view: View) -> Array:
        if len(self._bases()) > MAX_NESTED_VIEWS:
            return Array(view.read(self._read()))
        if len(view.shape) > MAX_RANK:
            raise ValueError(f"an array has at most {MAX_RANK} axes, not {len(view.shape)}")
        array = Array.__new__(Array)
        array._base, array._view = self, view
        return array

    def _selection(self) -> tuple[Array, Selection]:
        """An array, and the selection from it that this one is."""
        if self._base is not None and isinstance(self._view, Selection):
            return self._base, self._view
        return self, Selection.whole(self.shape)

    def _permuted(self, order: tuple[int, ...]) -> Array:
        base, selection = self._selection()
        return base._viewed(selection.permuted(order))

    def _reshaped(self, lengths: tuple[int, ...], copy: bool | None = None) -> Array:
        known = math.prod(length for length in lengths if length != -1)
        shape = tuple(self.size // known if n == -1 and known else n for n in lengths)
        if lengths.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != self.size:
            raise ValueError(f"an array of shape {self.shape} cannot have the shape {lengths}")
        strides = reshaped_strides(self.shape, self._strides(), shape)
        if copy or (copy is None and strides is None):
            return Array(_values.reshape(self._read(), shape))
        view = Reshaping(shape, strides or contiguous_strides(shape))
        if self._base is not None and isinstance(self._view, Reshaping):
            return self._base._viewed(view)
        return self._viewed(view)

    def _strides(self) -> Strides:
        if self._base is None:
            return contiguous_strides(self.shape)
        return view_strides(self._view, self._base._strides())

    def _read_only(self, read: Callable[[Value], Value]) -> Array:
        return self._viewed(ReadOnly(self.shape, self._strides(), read))

    # Attributes

    @property
    def shape(self) -> Shape:
        return self._value.shape if self._base is None else self._view.shape

    @property
    def dtype(self) -> DType:
        if self._base is None:
            return self._value.dtype
        dtype = self._base.dtype
        return np.finfo(dtype).dtype if isinstance(self._view, Part) else dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Device:
        return Device.DAEMON

    @property
    def T(self) -> Array:
        return self.transpose()

    @property
    def mT(self) -> Array:
        if (rank := self.ndim) < 2:
            raise ValueError(f"shape {self.shape} has no matrix to transpose")
        return self._permuted((*range(rank - 2), rank - 1, rank - 2))

    @property
    def real(self) -> Array:
        return self._viewed(Part(self.shape, False)) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Array:
        if self.dtype.kind == "c":
            return self._viewed(Part(self.shape, True))
        shape, dtype = self.shape, self.dtype
        return self._read_only(lambda _: filled(shape, 0, dtype))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"version {api_version!r} is not one of {', '.join(API_VERSIONS)}")
        return sys.modules[__name__.rpartition(".")[0]]

    def to_device(self, device: Device, /, *, stream: Any = None) -> Array:
        check_device(device)
        if stream is not None:
            raise ValueError("the daemon chooses the streams: stream must be None")
        return self

    # Indexing

    def _index(self, key: Any) -> tuple[list[Item], Array | None]:
        """The checked items, and the view that they give, if they give one."""
        items = expanded([*map(_item, key if isinstance(key, tuple) else (key,))], self.shape)
        basic = [item for item in items if item is None or isinstance(item, (int, slice))]
        if len(basic) < len(items):
            return items, None
        is_traced = self._is_traced()
        base, selection = (self, Selection.whole(self.shape)) if is_traced else self._selection()
        if (picked := selection.indexed(basic)) is None:
            return items, None
        if not is_traced:
            return items, base._viewed(picked)
        text = ",".join(map(item_text, basic)) or "..."
        strides = view_strides(picked, self._strides())
        return items, self._viewed(Subscript(picked.shape, strides, text))

    def __getitem__(self, key: Any, /) -> Array:
        items, view = self._index(key)
        if view is None:
            return Array(gather(self._read(), items))
        # Like NumPy's scalar, one element is a copy, so that `x[0], x[1] = x[1], x[0]` swaps.
        has_ellipsis = any(item is ... for item in (key if isinstance(key, tuple) else (key,)))
        return view if view.shape or has_ellipsis else Array(view._read())

    def __setitem__(self, key: Any, values: Any, /) -> None:
        items, view = self._index(key)
        if view is None:
            new = cast(operand(values), self.dtype)
            with _writing:
                self._write(scatter(self._read(), items, new))
        elif not view._is_same_view(values):  # as after `x[1:] += 1`, which has written already
            view._write(fitted(cast(operand(values), self.dtype), view.shape))

    def _is_same_view(self, other: object) -> bool:
        if not isinstance(other, Array) or other._base is None or other._base is not self._base:
            return False
        return isinstance(other._view, Selection) and other._view == self._view

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of zero axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, element: Any) -> bool:
        return bool((self == element).any())

    # Operators

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __matmul__(self, other: Any, /) -> Array:
        return Array(matmul(self._read(), value(other)))

    def __rmatmul__(self, other: Any, /) -> Array:
        return Array(matmul(value(other), self._read()))

    __imatmul__ = _in_place(__matmul__)

    def __neg__(self) -> Array:
        return Array(apply(np.negative, self._read()))

    def __pos__(self) -> Array:
        return Array(apply(np.positive, self._read()))

    def __abs__(self) -> Array:
        return Array(apply(np.absolute, self._read()))

    def __invert__(self) -> Array:
        return Array(apply(np.invert, self._read()))

    # Fetching

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("an array of gpuops.numpy cannot be viewed without a copy")
        return np.asarray(to_host(self._read()), dtype)

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not one number")
        return to_host(self._read()).item()

    def tolist(self) -> Any:
        return to_host(self._read()).tolist()

    def _number(self) -> Any:
        if self.shape:
            raise TypeError(f"only an array of zero axes is a number, not one of {self.shape}")
        return self.item()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} has no truth value: use any or all")
        return bool(self.item())

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"an array of {self.dtype} is not an index")
        return int(self._number())

    def __dlpack_device__(self) -> tuple[int, int]:
        return connection()._dlpack_device

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports a copy, since pending operations and other arrays may share the value."""
        if copy is False:
            raise BufferError("an array of gpuops.numpy is exported only as a copy")
        exported = self._read()
        if tuple(dl_device or self.__dlpack_device__()) == DLPACK_CPU:
            return to_host(exported).__dlpack__(max_version=max_version)
        if isinstance(exported, Complex):
            raise BufferError("a complex array is exported only to the host: export its parts")
        evaluate([exported])
        lent = connection().device(exported.data)  # type: ignore[arg-type]
        return lent.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __reduce__(self) -> tuple[object, ...]:
        return as_array, (to_host(self._read()),)

    def __repr__(self) -> str:
        if self._is_traced():
            return f"Array(traced, shape={self.shape}, dtype={self.dtype})"
        text = np.array2string(to_host(self._read()), separator=", ", prefix="Array(")
        return f"Array({text}, dtype={self.dtype})"

    def __format__(self, specification: str) -> str:
        return format(self._number(), specification) if specification else str(self)

    def __str__(self) -> str:
        return repr(self) if self._is_traced() else str(to_host(self._read()))

    # NumPy's methods, beyond the standard

    def copy(self) -> Array:
        return Array(self._read())

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Array:
        return self.copy()

    def astype(self, dtype: Any, *, copy: bool = True) -> Array:
        dtype = as_dtype(dtype)
        return Array(cast(self._read(), dtype)) if copy or dtype != self.dtype else self

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        if order != "C":
            raise ValueError(f"the only order is 'C', not {order!r}")
        return self._reshaped(integers(shape[0] if len(shape) == 1 else shape), copy)

    def ravel(self) -> Array:
        is_view = is_contiguous(self.shape, self._strides())
        return self._reshaped((self.size,), copy=not is_view)

    def flatten(self) -> Array:
        return self._reshaped((self.size,), copy=True)

    def transpose(self, *axes: Any) -> Array:
        given = axes[0] if len(axes) == 1 else axes or None
        order = as_axes(given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"{order} is no permutation of {self.ndim} axes")
        return self._permuted(order[::-1] if given is None else order)

    def conj(self) -> Array:
        return Array(_values.conjugate(self._read()))

    def dot(self, other: Any) -> Array:
        product: Array = self.__array_namespace__().dot(self, other)
        return product

    all, any, squeeze = _method("all"), _method("any"), _method("squeeze")
    min, max, argmin, argmax = map(_method, ("min", "max", "argmin", "argmax"))
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    cumsum, cumprod = _method("cumsum"), _method("cumprod")


_OPERANDS = (Array, *_SCALARS, np.ndarray, np.generic, list, tuple, range, DeviceArray, Named)


def _item(given: Any) -> Item:
    if given is None or given is ... or type(given) in (int, slice):
        return given  # type: ignore[no-any-return]
    if not isinstance(given, (bool, Array, np.ndarray)) and hasattr(given, "__index__"):
        return operator.index(given)
    if isinstance(given, _OPERANDS):
        is_empty_list = isinstance(given, (list, tuple)) and not np.size(given)
        index = from_host(np.array(given, int)) if is_empty_list else value(given)
        if isinstance(index, Node) and index.dtype.kind in "biu":
            return index
    kind = getattr(given, "dtype", type(given).__name__)
    raise IndexError(f"an index is an integer, a slice, None, ..., integers or a mask, not {kind}")


def value(given: Any, dtype: DType | None = None) -> Value:
    """The present value of an array, or of anything that `asarray` takes."""
    found: Value
    if isinstance(given, Array):
        found = given._read()
    elif isinstance(given, (DeviceArray, Named, Member)):
        copy = given._copy_on_device() if isinstance(given, Member) else connection().device(given)
        as_dtype(copy.dtype)
        found = leaf(copy)
        found = found if found.nbytes > HOST_BYTES else leaf(copy.numpy())
    else:
        refuse_mask(given)
        if is_sequence(given) and dtype is None:
            given = _from_sequence(given)  # which rounds no integer
        elif is_sequence(given):
            _kinds(given)  # refuses a masked array inside
        elif hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray):
            given = _from_object(given)
        found = from_host(np.asarray(given, dtype))
    return found if dtype is None else cast(found, dtype)


def operand(given: Any) -> Value | Scalar:
    """Like `value`, but Python's numbers stay as they are, and so take the other's dtype."""
    if type(given) is Array:
        return given._read()
    return given if type(given) in _SCALARS else value(given)


def as_array(given: Any) -> Array:
    return given if isinstance(given, Array) else Array(value(given))


def evaluated(nodes: list[Node]) -> list[Array]:
    """For results whose shapes depend on their data."""
    evaluate(nodes)
    return [*map(Array, nodes)]
