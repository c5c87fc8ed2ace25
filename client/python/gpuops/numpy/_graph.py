"""Adds nodes to the graph, and evaluates them early where it would hold too much."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence

from .._errors import Error
from ._dtypes import DType
from ._nodes import HOST_BYTES, TRACED, Cheap, Node, Number, TupleNode
from ._requests import evaluate
from ._shapes import Shape

MAX_RANK = 16
MAX_DEPTH = 64
# Pending work may keep more than so many arrays alive, or so many bytes, but not both.
MAX_HELD_ARRAYS, MAX_HELD_BYTES = 8, 256 << 20
# A result that is so many times smaller than its operand is tracked by `_SmallResults`.
SHRINK_RATIO = 4


def _is_too_much(sizes: Sequence[int]) -> bool:
    return len(sizes) > MAX_HELD_ARRAYS and sum(sizes) > MAX_HELD_BYTES


def make(
    text: str,
    operands: tuple[Node | Number, ...],
    shape: Shape,
    dtype: DType,
    kind: type[Node] = Node,
) -> Node:
    if len(shape) > MAX_RANK:
        raise ValueError(f"an array has at most {MAX_RANK} axes, not {len(shape)}")
    depth: float = 0
    held, holds_more = None, False
    for operand in operands:
        if isinstance(operand, Node):
            if operand.depth > depth:
                depth = operand.depth
            if held is None:
                held = operand.held
            elif (more := operand.held) is not held and more and not more <= held:
                held, holds_more = held | more, True
    if depth == TRACED:
        return kind(text, operands, shape, dtype, depth)
    node = kind(text, operands, shape, dtype, depth + 1, held)
    if depth >= MAX_DEPTH or (holds_more and held and _is_too_much([size for _, size in held])):
        _evaluate_early(node)
    return node


def _evaluate_early(node: Node) -> None:
    """A broadcast would take memory for each of its repeats, so its operand is evaluated."""
    inputs = [operand for operand in node.operands if isinstance(operand, Node)]
    if type(node) is TupleNode or (inputs and type(inputs[0]) is TupleNode):
        return  # `make_items` decides for all items at once
    if type(node) is Cheap and node.nbytes > sum(each.nbytes for each in inputs):
        evaluate(inputs)
        node.depth = 1
    else:
        evaluate([node])


def make_items(
    text: str, operands: tuple[Node | Number, ...], results: Sequence[tuple[Shape, DType]]
) -> list[Node]:
    """The items of an expression that gives a tuple."""
    group = make(text, operands, (), results[0][1], TupleNode)
    items = [make(f"{{0}}[{i}]", (group,), *result) for i, result in enumerate(results)]
    held = [size for _, size in group.held or ()]
    if MAX_DEPTH <= group.depth < TRACED or _is_too_much(held):
        del group
        evaluate(items)
    return items


def evaluate_fallible(*nodes: Node) -> None:
    """Evaluates what may fail on its data, so that the caller can catch the error."""
    evaluate([node for node in nodes if node.depth != TRACED])


class _SmallResults:
    """Evaluates small pending results, such as sums, once their operands take too much memory.

    Each keeps its operand alive, so a list with one for each turn of a loop would fill the GPU.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[weakref.ref[Node], int]] = []
        self._bytes = 0

    def track(self, node: Node, operand: Node) -> Node:
        size = operand.nbytes
        if size > HOST_BYTES and size >= SHRINK_RATIO * node.nbytes and node.depth != TRACED:
            if self._bytes > MAX_HELD_BYTES and len(self._entries) > MAX_HELD_ARRAYS:
                self._free_memory()
            self._entries.append((weakref.ref(node), size))
            self._bytes += size
        return node

    def _free_memory(self) -> None:
        """Forgets the entries that are done. If most are not, it evaluates those instead."""
        entries, self._entries, self._bytes = self._entries, [], 0
        alive = [(node, size) for entry, size in entries if (node := entry()) and node.data is None]
        if 2 * len(alive) <= len(entries):
            self._entries += [(weakref.ref(node), size) for node, size in alive]
            self._bytes += sum(size for _, size in alive)
            return
        nodes = [node for node, _ in alive]
        # An error belongs to whoever reads that node, and must not keep the others pending.
        for batch in [nodes, *([node] for node in nodes)]:
            with contextlib.suppress(Error, IndexError, ValueError):
                evaluate(batch)


track_small = _SmallResults().track
