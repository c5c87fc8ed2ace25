"""Checks an index, and reads or assigns through one that has arrays in it."""

from __future__ import annotations

import math
from types import EllipsisType

import numpy as np

from ._arithmetic import where
from ._graph import evaluate_fallible, make, track_small
from ._nodes import Node
from ._requests import UNKNOWN
from ._shapes import Shape, broadcast
from ._values import Value, check_broadcast, each, linear, reshape, stored, with_known_shape
from ._views import item_text

Item = int | slice | None | Node | EllipsisType


def _is_mask(item: Item) -> bool:
    return isinstance(item, Node) and item.dtype.kind == "b"


def _span(item: Item) -> int:
    """How many axes the item takes."""
    if isinstance(item, Node) and _is_mask(item):
        return len(item.shape)
    return int(item is not None and item is not ...)


def check_range(item: int | Node, length: int) -> None:
    """Indices that are held in this process are checked at once, and others when they are used."""
    data = item.data if isinstance(item, Node) else None
    known = [item] if isinstance(item, int) else []
    if isinstance(data, np.ndarray) and data.size:
        known = [int(data.min()), int(data.max())]
    for index in known:
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for an axis of length {length}")


def expanded(items: list[Item], shape: Shape) -> list[Item]:
    """The items, checked, with a slice for each axis that they leave out.

    An ellipsis of no axes stays if there are arrays, since it separates them as a slice does.
    """
    missing = len(shape) - sum(map(_span, items))
    ellipses = [at for at, item in enumerate(items) if item is ...]
    if missing < 0:
        raise IndexError(f"too many indices for shape {shape}")
    if len(ellipses) > 1:
        raise IndexError("an index has at most one ellipsis")
    at = ellipses[0] if ellipses else len(items)
    if missing or not any(isinstance(item, Node) for item in items):
        items = [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]
    axis = 0
    for item in items:
        if isinstance(item, Node) and _is_mask(item):
            if item.shape != (lengths := shape[axis : axis + len(item.shape)]):
                raise IndexError(f"a mask of shape {item.shape} does not fit axes of {lengths}")
        elif isinstance(item, (int, Node)):
            check_range(item, shape[axis])
        axis += _span(item)
    return items


def _describe(items: list[Item], shape: Shape) -> tuple[str, list[Node], Shape]:
    """The index as text, its operands from {1} on, and the shape that it picks."""
    texts: list[str] = []
    operands: list[Node] = []
    lengths: list[int] = []
    positions: list[int] = []
    first = axis = 0
    for position, item in enumerate(items):
        if isinstance(item, slice):
            lengths.append(len(range(shape[axis])[item]))
            texts.append(item_text(item))
        elif isinstance(item, (int, Node)):
            first = first if positions else len(lengths)
            positions.append(position)
            operands += [item] if isinstance(item, Node) else []
            texts.append(f"{{{len(operands)}}}" if isinstance(item, Node) else str(item))
        else:
            texts.append("None" if item is None else "...")
            lengths += [1] * (item is None)
        axis += _span(item)
    if any(map(_is_mask, items)):
        return ",".join(texts), operands, UNKNOWN
    try:
        picked_shape = broadcast(*(operand.shape for operand in operands))
    except ValueError as error:
        raise IndexError(f"the arrays of an index: {error}") from None
    if positions and positions[-1] - positions[0] >= len(positions):  # not side by side
        first = 0
    return ",".join(texts), operands, (*lengths[:first], *picked_shape, *lengths[first:])


def gather(value: Value, items: list[Item]) -> Value:
    index, operands, shape = _describe(items, value.shape)
    result = linear(f"{{0}}[{index}]", value, shape, *operands)
    return with_known_shape(result) if shape == UNKNOWN else each(track_small, result, value)


def fitted(values: Value, shape: Shape) -> Value:
    """Values to assign may have leading axes of length 1 that the target lacks."""
    extra = len(values.shape) - len(shape)
    if extra > 0 and math.prod(values.shape[:extra]) == 1:
        values = reshape(values, values.shape[extra:])
    check_broadcast(values.shape, shape)
    return values


def scatter(base: Value, items: list[Item], values: Value) -> Value:
    index, operands, shape = _describe(items, base.shape)
    rest = [item for item in items[1:] if item != slice(None) and item is not ...]
    if _is_mask(items[0]) and not rest and math.prod(values.shape) == 1:
        mask = operands[0]
        mask_shape = (*mask.shape, *[1] * (len(base.shape) - len(mask.shape)))
        return where(reshape(mask, mask_shape), reshape(values, ()), base)
    text = f"assign({{0}},s_[{index}],{{{len(operands) + 1}}})"
    result = each(
        lambda old, new: make(text, (old, *operands, new), old.shape, old.dtype),
        base,
        values if shape == UNKNOWN else fitted(values, shape),
    )
    # An assignment that fails must leave the array as it was.
    if shape == UNKNOWN or not all(isinstance(index.data, np.ndarray) for index in operands):
        evaluate_fallible(*stored([result]))
    return result
