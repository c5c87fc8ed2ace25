"""Rules for operators that pick elements, or replace them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ._lengths import Length, greatest
from ._node import Node, Outputs, rule
from ._values import UnsupportedError

if TYPE_CHECKING:
    from ._values import Value


def slices(node: Node) -> list[tuple[Any, Any, Any]]:
    """Start, stop and step for each axis."""
    starts, stops = node.integers(1), node.integers(2)
    steps = node.integers(4) if node.has(4) else [1] * len(starts)
    lengths = node.original(0).lengths
    bounds: list[tuple[Any, Any, Any]] = [(None, None, None)] * len(lengths)
    for i, axis in enumerate(node.numbers(3) or range(len(starts))):
        start, step = starts[i], steps[i]
        # Going backwards from before the first element, ONNX takes that element and Python none.
        if all(isinstance(n, Length) or n < 0 for n in (start, step)):
            start = greatest(start, -lengths[axis])
        bounds[axis] = start, stops[i], step
    return bounds


@rule("Slice")
def slice_(node: Node) -> Outputs:
    x, bounds = node[0], slices(node)
    node.shape = tuple(
        None
        if n is None or any(isinstance(b, Length) for b in each)
        else len(range(n)[slice(*each)])
        for n, each in zip(x.shape, bounds, strict=True)
    )
    items = (":" if each[0] is None else ":".join(map(str, each)) for each in bounds)
    return f"{x}[{', '.join(items)}]"


@rule("Gather")
def gather(node: Node) -> Outputs:
    x, indices, axis = node[0], node[1], node.axis()
    if indices.known is not None and not indices.rank:
        return f"{x}[{':, ' * axis}{node.integers(1)[0]}]"
    return f"take({x}, {indices}, {axis})"


def _places(indices: Value, axis: int, rank: int) -> str:
    """0, 1, 2... along one of `rank` axes, for each element of the indices."""
    return f"arange({indices.lengths[axis]})[:{', None' * (rank - axis - 1)}]"


def _element_index(node: Node) -> str:
    indices, axis = node[1], node.axis()
    return ", ".join(
        str(indices) if i == axis else _places(indices, i, indices.rank)
        for i in range(indices.rank)
    )


def _tuple_index(node: Node) -> list[str]:
    indices, batch_rank = node[1], node.get("batch_dims", 0)
    count = indices.shape[-1]
    if count is None:
        raise UnsupportedError("indices whose last axis is dynamic")
    batch = [_places(indices, i, indices.rank - 1) for i in range(batch_rank)]
    return batch + [f"{indices}[..., {i}]" for i in range(count)]


@rule("GatherElements")
def gather_elements(node: Node) -> Outputs:
    return f"{node[0]}[{_element_index(node)}]"


@rule("GatherND")
def gather_tuples(node: Node) -> Outputs:
    if not (index := _tuple_index(node)):
        raise UnsupportedError("indices whose last axis is empty")
    return f"{node[0]}[{', '.join(index)}]"


def _scatter(node: Node, index: str, indexed_rank: int) -> str:
    names = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}
    name = node.choice("reduction", "none", *names) if node.get("reduction") else "none"
    reduce = f', reduce="{names[name]}"' if name in names else ""
    x = node[0]
    count = math.prod(x.lengths[:indexed_rank])
    table = node.text.let(f"reshape({x}, ({count},) + {x}.shape[{indexed_rank}:])")
    rows = f"reshape(arange(len({table})), {x}.shape[:{indexed_rank}])[{index}]"
    return f"reshape(scatter({table}, {rows}, {node[2]}{reduce}), {x}.shape)"


@rule("ScatterElements")
def scatter_elements(node: Node) -> Outputs:
    return _scatter(node, _element_index(node), node[0].rank)


@rule("ScatterND")
def scatter_tuples(node: Node) -> Outputs:
    index = _tuple_index(node)
    return _scatter(node, ", ".join(index) or "...", len(index))


@rule("NonZero")
def nonzero(node: Node) -> Outputs:
    if not node[0].rank:
        raise UnsupportedError("a scalar")
    node.shape = node[0].rank, None
    return f"stack(nonzero({node[0]}))"


@rule("Compress")
def compress(node: Node) -> Outputs:
    x, axis = node[0], node.get("axis")
    node.shape = (None,)
    if axis is not None:
        node.shape = tuple(None if i == node.axis() else n for i, n in enumerate(x.shape))
    return f"take({x}, flatnonzero({node[1]}), {axis})"


@rule("OneHot")
def one_hot(node: Node) -> Outputs:
    x, (depth,), values = node[0], node.integers(1), node[2]
    axis = node.get("axis") % (x.rank + 1)
    node.shape = (*x.shape[:axis], depth if isinstance(depth, int) else None, *x.shape[axis:])
    index = f"(i64({x}) + (i64({x}) < 0) * {depth})[..., None]"
    return f"moveaxis(where({index} == arange({depth}), {values}[1], {values}[0]), -1, {axis})"


@rule("ArrayFeatureExtractor")
def extract_features(node: Node) -> Outputs:
    x = node[0]
    picked = f"take({x}, ravel({node[1]}), -1){'[None]' * (x.rank == 1)}"
    return node.output(picked, x.dtype, (*(x.shape[:-1] or (1,)), None))
