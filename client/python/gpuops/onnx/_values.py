"""What the converter knows of a tensor, and the text that it writes for one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .._errors import Error, Status
from .._values import NAMES, dtype_number
from ..bundles import quote
from ._lengths import Integer, Length, Shape

if TYPE_CHECKING:
    from collections.abc import Iterable

    from numpy.typing import NDArray

    from ._node import Node

Array: TypeAlias = "NDArray[Any]"


class UnsupportedError(Error):
    """A valid model that has something which gpuops lacks."""

    def __init__(self, message: str, inputs: frozenset[str] = frozenset()) -> None:
        super().__init__(Status.UNSUPPORTED, message)
        self.inputs = inputs  # the model may convert if these of its inputs are constants

    def __reduce__(self) -> tuple[object, ...]:
        return UnsupportedError, (self.message, self.inputs)


def dtype_name(dtype: np.dtype[Any]) -> str:
    try:
        return NAMES[dtype_number(dtype)]
    except Error:
        raise UnsupportedError(f"tensors of {'text' if dtype.hasobject else dtype}") from None


def number_text(number: object) -> str:
    if isinstance(number, (bool, np.bool_, int, np.integer, Length)):
        return str(number)
    return re.sub("inf|nan", r"np.\g<0>", repr(float(number)))  # type: ignore[arg-type]


def tuple_text(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def widened(x: Value) -> str:
    """In at least f32, for powers and sums that overflow 16 bits on the way to a result."""
    return f"astype({x}, ({x} * f32(1)).dtype)"


@dataclass(eq=False)
class Value:
    name: str  # in the function's text
    dtype: np.dtype[Any]  # in the model
    shape: Shape
    known: Array | None = None  # a constant; or with dtype object, integers and Lengths
    is_narrow: bool = False  # it is f32 in the model, and has the narrow dtype in the text
    source: Node | None = None
    inputs: frozenset[str] = frozenset()  # of the model, on whose elements it depends

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"

    @property
    def constant(self) -> Array | None:
        return None if self.known is None or self.known.dtype == object else self.known

    @property
    def lengths(self) -> list[Integer]:
        return [Length(f"{self}.shape[{i}]") if n is None else n for i, n in enumerate(self.shape)]


class Text:
    """The statements and arrays of a function. Those that no result needs are left out."""

    def __init__(self) -> None:
        self._statements: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._arrays: dict[str, tuple[str, Array]] = {}

    def let(self, expression: str) -> str:
        """Gives a name for the expression."""
        if expression in self._statements:
            return expression
        name = self._names.setdefault(expression, f"t{len(self._statements)}")
        self._statements.setdefault(name, expression)
        return name

    def redefine(self, name: str, expression: str) -> None:
        self._statements[name] = expression

    def constant(self, array: Array, key: str = "") -> Value:
        """`key` says what the array is, to those who list the function's arrays."""
        dtype = dtype_name(array.dtype)
        if array.size <= 1:
            number = number_text(array.item()) if array.size else 0
            name = self.let(f"full({tuple_text(array.shape)}, {number}, {dtype})")
        else:
            key = f"{len(self._arrays)}:{key[-100:]}"
            name = self.let(f"arrays[{quote(key)}]")
            self._arrays[name] = key, array
        return Value(name, array.dtype, array.shape, array)

    def key(self, value: Value) -> str:
        return self._arrays[value.name][0].partition(":")[2] if value.name in self._arrays else ""

    def integers(self, array: Array, dtype: np.dtype[Any]) -> Value:
        """From an array of objects, some of which may be Lengths."""
        if not any(isinstance(item, Length) for item in array.flat):
            return self.constant(array.astype(dtype))
        items = [Length(self.let(n.text)) if isinstance(n, Length) else int(n) for n in array.flat]
        listed = items[0] if len(items) == 1 else tuple_text(items)
        name = self.let(f"reshape(array({listed}, {dtype_name(dtype)}), {tuple_text(array.shape)})")
        return Value(name, dtype, array.shape, np.array(items, object).reshape(array.shape))

    def _reads(self, expression: str) -> list[str]:
        return re.findall(r"\bt\d+\b", re.sub(r'"[^"]*"', "", expression))

    def finish(self, results: str) -> tuple[str, dict[str, Array]]:
        needed, waiting = set(), self._reads(results)
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += self._reads(self._statements[name])
        lines: dict[str, str] = {}

        # Only a redefined name reads later ones, so this does not recurse far.
        def write(name: str) -> None:
            if name not in lines:
                for earlier in self._reads(self._statements[name]):
                    write(earlier)
                lines[name] = f"{name} = {self._statements[name]}"

        for name in self._statements:
            if name in needed:
                write(name)
        arrays = dict(entry for name, entry in self._arrays.items() if name in needed)
        return "\n".join([*lines.values(), results]), arrays
