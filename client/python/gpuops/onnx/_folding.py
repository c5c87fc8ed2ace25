"""Computes at conversion what follows from constants and shapes alone.

Exporters spell a shape such as (batch, tokens, 12, 32) as operators on small tensors. Here those
become plain integers of the text, which cost the daemon no step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ._indexing import slices
from ._lengths import Length, choose, compare
from ._node import MAX_SHAPE_DATA
from ._shapes import filler

if TYPE_CHECKING:
    from ._lengths import Integer
    from ._node import Node
    from ._values import Array, Value

Fold = Callable[..., Any]


def _each(function: Fold, arity: int = 2) -> Fold:
    """For an operation that NumPy cannot apply to Lengths."""
    return lambda _, *arrays: np.frompyfunc(function, arity, 1)(*arrays)


def _truncating_quotient(a: Integer, b: Integer) -> Integer:
    if isinstance(a, Length) or isinstance(b, Length):
        return Length(f"({a} // {b} + ({a} % {b} != 0) * ({a} * {b} < 0))")
    return a // b + (a % b != 0 and a * b < 0)


def _reshape(node: Node, x: Array, shape: Array) -> Array:
    keeps = not node.get("allowzero")
    return x.reshape([x.shape[i] if n == 0 and keeps else n for i, n in enumerate(shape)])


def _axes(node: Node) -> tuple[int, ...] | None:
    axes = node.numbers(1, "axes")
    return None if axes is None else tuple(axes)


def _slice(node: Node, x: Array, *_: Array) -> Array:
    return x[tuple(slice(*bounds) for bounds in slices(node))]


# These move elements of their first input, whatever they are. Further inputs must be constants.
MOVES: dict[str, Fold] = {
    "Gather": lambda node, x, indices: np.take(x, indices.astype(int), node.axis()),
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda node, x, *_: np.squeeze(x, _axes(node)),
    "Transpose": lambda node, x: np.transpose(x, node.get("perm")),
    "Unsqueeze": lambda node, x, *_: np.expand_dims(x, _axes(node) or ()),
}
# These take Lengths in any input.
ON_INTEGERS: dict[str, Fold] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, x: -x,
    "Div": _each(_truncating_quotient),
    "Equal": _each(lambda a, b: compare(a, "==", b)),
    "Less": _each(lambda a, b: compare(a, "<", b)),
    "Greater": _each(lambda a, b: compare(a, ">", b)),
    "Where": _each(choose, 3),
    "Cast": lambda _, x: x + 0,  # As an index, a bool would be a mask.
    "Concat": lambda node, *parts: np.concatenate(parts, node.axis()),
}
# These take only constants.
ON_CONSTANTS: dict[str, Fold] = {
    **{name: ON_INTEGERS[name] for name in ("Add", "Sub", "Mul", "Neg", "Concat")},
    "Cast": lambda _, x: x,
    "Div": lambda _, a, b: a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b,
    "Mod": lambda node, a, b: np.fmod(a, b) if node.get("fmod") else a % b,
    "Equal": lambda _, a, b: a == b,
    "Less": lambda _, a, b: a < b,
    "Greater": lambda _, a, b: a > b,
    "Where": lambda _, *arrays: np.where(*arrays),
    "Sqrt": lambda _, x: np.sqrt(x),
    "Reciprocal": lambda _, x: 1 / x,
    "Range": lambda _, *bounds: np.arange(*(bound.item() for bound in bounds)),
    "ConstantOfShape": lambda node, shape: np.full(shape, filler(node)),
}


def fold(node: Node) -> Value | None:
    values = [value for value in node.given if value]
    arrays = [value.known for value in values if value.known is not None]
    if not arrays or len(arrays) < len(values):
        return None
    is_constant = [value.constant is not None for value in values]
    if node.operator == "Range" and any(value.rank for value in values):
        return None  # Shape inference refuses what ONNX's own AffineGrid has.
    if node.operator in MOVES and all(is_constant[1:]):
        function = MOVES[node.operator]
    elif node.operator in ON_CONSTANTS and all(is_constant):
        function = ON_CONSTANTS[node.operator]
    elif node.operator in ON_INTEGERS and not any(value.is_float for value in values):
        # A cast to anything but a wide integer may change the value.
        if node.operator == "Cast" and node.output_type()[0] not in (np.int32, np.int64):
            return None
        function, arrays = ON_INTEGERS[node.operator], [each.astype(object) for each in arrays]
    else:
        return None
    dtype, shape = node.output_type()
    if node.operator not in MOVES:
        # What a broadcast makes large is better computed than stored.
        most = sum(array.size for array in arrays) if all(is_constant) else 0
        if (
            shape is None
            or None in shape
            or math.prod(n or 0 for n in shape) > max(most, MAX_SHAPE_DATA)
        ):
            return None
    with np.errstate(all="ignore"):
        result = function(node, *arrays)
        if not all(is_constant):
            return node.text.integers(np.array(result, object), dtype)
        return node.text.constant(np.asarray(result).astype(dtype), node.text.key(values[0]))
