"""Views: how an array's value follows from that of its base, and how a write goes back."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ._graph import make, track_small
from ._nodes import TRACED, Cheap, Node, Number, leaf
from ._shapes import Shape, Strides
from ._values import Complex, Value, broadcast_to, each, linear, reshape, transpose

# A slice or an integer is part of a plan. Where so few elements are picked, a copy costs less than
# a new plan, so a position that a loop is likely to move is passed as data.
_COPIED_ELEMENTS = 1 << 16
# A slice that comes so near an end of its axis is taken to be a fixed one, like a stencil's.
_MARGIN = 8


def item_text(item: int | slice | None) -> str:
    """As it was written, so that the text serves any length."""
    if not isinstance(item, slice):
        return str(item)
    parts = (
        "" if n is None else str(operator.index(n)) for n in (item.start, item.stop, item.step)
    )
    return ":".join(parts).removesuffix(":")


def _range_text(picked: range, length: int) -> str:
    if not picked:
        return ":0"
    step = picked.step if len(picked) > 1 else 1
    first, stop = picked[0], picked[-1] + step
    start = None if first == (0 if step > 0 else length - 1) else first
    return item_text(
        slice(start, stop if 0 <= stop < length else None, None if step == 1 else step)
    )


class Selection(NamedTuple):
    """Integers, slices, a permutation and new axes, in one."""

    base_shape: Shape
    # What is taken of each axis of the base.
    picks: tuple[int | range, ...]
    # For each axis of the view, the base's, or None if it is new.
    axes: tuple[int | None, ...]

    @staticmethod
    def whole(shape: Shape) -> Selection:
        return Selection(shape, tuple(map(range, shape)), tuple(range(len(shape))))

    def _range(self, axis: int | None) -> range:
        picked = range(1) if axis is None else self.picks[axis]
        assert isinstance(picked, range)
        return picked

    @property
    def shape(self) -> Shape:
        return tuple([len(self._range(axis)) for axis in self.axes])

    def indexed(self, items: list[int | slice | None]) -> Selection | None:
        """Takes an item for each axis. None if that empties a new axis, which it cannot express."""
        picks, axes, old = list(self.picks), [], iter(self.axes)
        for item in items:
            axis = None if item is None else next(old)
            picked = range(1) if item is None else self._range(axis)[item]
            if isinstance(picked, range):
                axes.append(axis)
            if axis is not None:
                picks[axis] = picked
            elif picked == range(0):
                return None
        return Selection(self.base_shape, tuple(picks), tuple(axes))

    def permuted(self, order: tuple[int, ...]) -> Selection:
        return self._replace(axes=tuple(self.axes[axis] for axis in order))

    def _index(self, base: Node) -> tuple[str, list[Node | Number]]:
        """The text of the picks, with operands from {1} on. It is empty if they pick all."""
        as_data = base.depth != TRACED and math.prod(self.shape) <= _COPIED_ELEMENTS
        only_slices = all(isinstance(picked, range) for picked in self.picks)
        items: list[str] = []
        operands: list[Node | Number] = []
        for picked, length in zip(self.picks, self.base_shape, strict=True):
            slot = f"{{{len(operands) + 1}}}"
            if isinstance(picked, int):
                items.append(slot)
                operands.append(leaf(np.array(picked)) if as_data else picked)
            elif as_data and only_slices and not operands and _is_window(picked, length):
                items.append(f"arange({len(picked)})+{slot}")
                operands.append(picked.start)
            else:
                items.append(_range_text(picked, length))
        return "" if set(items) <= {":"} else ",".join(items), operands

    def _order(self) -> tuple[int, ...]:
        axes = [axis for axis in self.axes if axis is not None]
        return tuple(map(sorted(axes).index, axes))

    def _pick(self, base: Node) -> Node:
        index, operands = self._index(base)
        if not index:
            return base
        shape = tuple([len(picked) for picked in self.picks if isinstance(picked, range)])
        return track_small(
            make(f"{{0}}[{index}]", (base, *operands), shape, base.dtype, Cheap), base
        )

    def read(self, base: Value) -> Value:
        value = transpose(each(self._pick, base), self._order())
        if None not in self.axes:
            return value
        index = ",".join("None" if axis is None else ":" for axis in self.axes)
        return linear(f"{{0}}[{index}]", value, self.shape, kind=Cheap)

    def _assign(self, base: Node, values: Node) -> Node:
        index, operands = self._index(base)
        text = f"assign({{0}},s_[{index}],{{{len(operands) + 1}}})"
        return make(text, (base, *operands, values), base.shape, base.dtype)

    def write(self, base: Value, values: Value) -> Value:
        order = self._order()
        if self.axes != tuple(sorted(axis for axis in self.axes if axis is not None)):
            shape = tuple(len(self._range(axis)) for axis in self.axes if axis is not None)
            values = reshape(broadcast_to(values, self.shape), shape)
            values = transpose(values, tuple(map(order.index, range(len(order)))))
        if self.picks == tuple(map(range, self.base_shape)):
            return broadcast_to(values, base.shape)
        return each(self._assign, base, values)


def _is_window(picked: range, length: int) -> bool:
    return picked.step == 1 and _MARGIN < picked.start < picked.stop < length - _MARGIN


class Subscript(NamedTuple):
    """An index of a traced array. A Selection would fit it to the length that the trace has."""

    shape: Shape
    strides: Strides
    text: str

    def read(self, base: Value) -> Value:
        return linear(f"{{0}}[{self.text}]", base, self.shape, kind=Cheap)

    def write(self, base: Value, values: Value) -> Value:
        text = f"assign({{0}},s_[{self.text}],{{1}})"
        return each(lambda old, new: make(text, (old, new), old.shape, old.dtype), base, values)


class Reshaping(NamedTuple):
    shape: Shape
    strides: Strides

    def read(self, base: Value) -> Value:
        return reshape(base, self.shape)

    def write(self, base: Value, values: Value) -> Value:
        return reshape(broadcast_to(values, self.shape), base.shape)


class Part(NamedTuple):
    """The real or the imaginary part of a complex array."""

    shape: Shape
    is_imaginary: bool

    def read(self, base: Value) -> Value:
        assert isinstance(base, Complex)
        return base.imag if self.is_imaginary else base.real

    def write(self, base: Value, values: Value) -> Value:
        part = broadcast_to(values, self.shape)
        assert isinstance(base, Complex) and isinstance(part, Node)
        return Complex(base.real, part) if self.is_imaginary else Complex(part, base.imag)


class ReadOnly(NamedTuple):
    """A broadcast, a diagonal or a named array."""

    shape: Shape
    strides: Strides
    read: Callable[[Value], Value]

    def write(self, base: Value, values: Value) -> Value:
        raise ValueError("a broadcast, a diagonal or a named array is read-only: write to a copy")


View = Selection | Subscript | Reshaping | Part | ReadOnly


def view_strides(view: View, base: Strides) -> Strides:
    if isinstance(view, Selection):
        return tuple(0 if i is None else view._range(i).step * base[i] for i in view.axes)
    return tuple(2 * stride for stride in base) if isinstance(view, Part) else view.strides
