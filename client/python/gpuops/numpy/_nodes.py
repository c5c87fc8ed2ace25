"""The graph of pending operations, and its text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .._arrays import DeviceArray, Named
from ._dtypes import DType
from ._shapes import Shape

# Values of up to so many bytes are held in this process, and travel inside requests and replies.
HOST_BYTES = 16 << 10
# The depth of whatever depends on a parameter of a function that is being traced.
TRACED = math.inf

Number = bool | int | float
Data = np.ndarray[Any, DType] | DeviceArray | Named


class Node:
    """A real array that never changes. It is *pending* until it has `data`.

    `text` is an expression in which {0}, {1}, ... stand for the operands. Lines before its last
    may assign to names that have no digits.
    """

    __slots__ = ("__weakref__", "data", "depth", "dtype", "held", "operands", "shape", "text")

    def __init__(
        self,
        text: str,
        operands: tuple[Node | Number, ...],
        shape: Shape,
        dtype: DType,
        depth: float = 0,
        held: frozenset[tuple[int, int]] | None = None,
    ) -> None:
        self.text = text
        self.operands = operands
        self.shape = shape
        self.dtype = dtype
        self.data: Data | None = None
        # The longest chain of pending operations that ends here.
        self.depth = depth
        # The id() and bytes of each device array that this keeps alive.
        self.held = held

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def set_data(self, data: Data) -> Node:
        # Another thread reads the operands first, and trusts them only if there is no data after.
        self.data = data
        self.operands, self.depth = (), 0
        self.held = frozenset([(id(data), self.nbytes)]) if type(data) is DeviceArray else None
        return self


class Cheap(Node):
    """Costs nothing to compute again, like a slice or `zeros`, so it is not worth memory."""

    __slots__ = ()


class TupleNode(Cheap):
    """A tuple, which is no result by itself. Other nodes take its items."""

    __slots__ = ()


def leaf(data: Data) -> Node:
    return Node("", (), data.shape, data.dtype).set_data(data)


def in_order(targets: Iterable[Node]) -> Iterator[tuple[Node, tuple[Node | Number, ...]]]:
    """Each pending node that the targets need, with its operands, after those."""
    seen: set[Node] = set()
    stack: list[Any] = [*targets][::-1]
    while stack:
        node = stack.pop()
        if type(node) is tuple:
            yield node
        elif isinstance(node, Node) and node not in seen:
            operands = node.operands
            if node.data is None:
                seen.add(node)
                stack.append((node, operands))
                stack += operands[::-1]


class Text:
    """Statements that compute nodes. `bind` gives the text for a number, or a node with data."""

    def __init__(self, bind: Callable[[Node | Number], str]) -> None:
        self._bind = bind
        self._names: dict[int, str] = {}
        self.statements: list[str] = []
        self.length = 0

    def name(self, operand: Node | Number) -> str:
        if not isinstance(operand, Node):
            return self._bind(operand)
        return self._names.get(id(operand)) or self._names.setdefault(
            id(operand), self._bind(operand)
        )

    def add(self, node: Node, operands: tuple[Node | Number, ...], text: str | None = None) -> None:
        text = text or node.text.format(*map(self.name, operands))
        before, newline, last = text.rpartition("\n")
        name = self._names[id(node)] = f"t{len(self.statements)}"
        self.statements.append(f"{before}{newline}{name}={last}\n")
        self.length += len(self.statements[-1])

    def ending_in(self, results: Iterable[Node]) -> str:
        return "".join(self.statements) + ",".join(map(self.name, results))
