"""Rules for operators that make tensors, or rearrange them."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import numpy_helper

from ._lengths import choose, compare, greatest, static
from ._node import Node, Outputs, rule
from ._values import UnsupportedError, number_text, tuple_text

if TYPE_CHECKING:
    from ._lengths import Integer
    from ._values import Value


def reshaped(node: Node, x: Value | str, lengths: list[Integer]) -> str:
    node.shape = static(lengths)
    return f"reshape({x}, {tuple_text(lengths)})"


@rule("Constant")
def constant(node: Node) -> Outputs:
    (attribute,) = node.proto.attribute
    value = node.get(attribute.name)
    if attribute.name == "value":
        return node.text.constant(numpy_helper.to_array(value))
    if not attribute.name.startswith(("value_float", "value_int")):
        raise UnsupportedError(attribute.name)
    return node.text.constant(np.array(value, "f4" if "float" in attribute.name else "i8"))


def filler(node: Node) -> Any:
    tensor = node.get("value")
    return 0.0 if tensor is None else numpy_helper.to_array(tensor).item()


@rule("ConstantOfShape")
def full(node: Node) -> Outputs:
    lengths = node.integers(0)
    node.shape = static(lengths)
    return f"full({tuple_text(lengths)}, {number_text(filler(node))})"


@rule("Range")
def arange(node: Node) -> Outputs:
    if not node[0].is_float:
        bounds = ", ".join(str(node.integers(i)[0]) for i in range(3))
        return node.output(f"arange({bounds})", node[0].dtype, (None,))
    start, limit, step = (f"f64({value})" for value in node.inputs)
    count = f"i64(reshape(relu(ceil(({limit} - {start}) / {step})), ()))"
    numbers = f"astype({start} + arange({count}) * {step}, {node[0]}.dtype)"
    return node.output(numbers, node[0].dtype, (None,))


@rule("EyeLike")
def eye(node: Node) -> Outputs:
    rows, columns = node[0].lengths
    is_diagonal = f"arange({columns}) - arange({rows})[:, None] == {node.get('k')}"
    return f"astype({is_diagonal}, {node[0]}.dtype)"


@rule("Shape", "Size")
def shape(node: Node) -> Outputs:
    lengths = node.original(0).lengths[node.get("start", 0) : node.get("end")]
    known = lengths if node.operator == "Shape" else math.prod(lengths)
    return node.text.integers(np.array(known, object), np.dtype(np.int64))


@rule("Reshape")
def reshape(node: Node) -> Outputs:
    x, lengths = node[0], node.integers(1)
    if not node.get("allowzero"):
        for i, (old, new) in enumerate(zip(x.lengths, lengths, strict=False)):
            lengths[i] = choose(compare(new, "==", 0), old, new)
    size, rest = math.prod(x.lengths), math.prod([n for n in lengths if n != -1])
    if -1 in lengths and isinstance(size, int) and isinstance(rest, int) and rest:
        lengths[lengths.index(-1)] = size // rest
    return reshaped(node, x, lengths)


@rule("Flatten")
def flatten(node: Node) -> Outputs:
    lengths, axis = node[0].lengths, node.axis()
    return reshaped(node, node[0], [math.prod(lengths[:axis]), math.prod(lengths[axis:])])


@rule("Squeeze")
def squeeze(node: Node) -> Outputs:
    axes = node.numbers(1, "axes")
    if axes is None and None in node[0].shape:
        raise UnsupportedError("no axes, on a tensor with a dynamic axis")
    return f"squeeze({node[0]}, {axes and tuple_text(axes)})"


@rule("Unsqueeze")
def unsqueeze(node: Node) -> Outputs:
    axes = node.numbers(1, "axes") or []
    rank = node[0].rank + len(axes)
    added = {axis % rank for axis in axes}
    return f"{node[0]}[{', '.join('None' if i in added else ':' for i in range(rank)) or '...'}]"


@rule("Transpose")
def transpose(node: Node) -> Outputs:
    axes = node.get("perm")
    return f"transpose({node[0]}, {axes and tuple_text(axes)})"


@rule("Expand")
def expand(node: Node) -> Outputs:
    x, lengths = node[0], list["Integer"]()
    for old, new in itertools.zip_longest(x.lengths[::-1], node.integers(1)[::-1], fillvalue=1):
        if isinstance(old, int) and old != 1:
            lengths.insert(0, old)
        else:
            lengths.insert(0, new if old == 1 else choose(compare(new, "==", 1), old, new))
    node.shape = static(lengths)
    return f"broadcast_to({x}, {tuple_text(lengths)})"


@rule("Tile")
def tile(node: Node) -> Outputs:
    times = node.integers(1)
    node.shape = static(a * b for a, b in zip(node[0].lengths, times, strict=True))
    return f"tile({node[0]}, {tuple_text(times)})"


@rule("Concat")
def concatenate(node: Node) -> Outputs:
    return f"concatenate({tuple_text(node.inputs)}, {node.axis()})"


@rule("Split")
def split(node: Node) -> Outputs:
    x, axis, count = node[0], node.axis(), len(node.proto.output)
    sizes: list[Integer] | None = node.integers(1) if node.has(1) else node.get("split")
    if not sizes:
        each = (x.lengths[axis] + (count - 1)) // count
        sizes = [each] * (count - 1) + [greatest(x.lengths[axis] - each * (count - 1), 0)]
    cuts = tuple_text(itertools.accumulate(sizes[:-1]))
    parts = node.text.let(f"split({x}, {cuts}, {axis})")
    return [
        node.output(f"{parts}[{i}]", x.dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
        for i, size in enumerate(static(sizes))
    ]


@rule("Pad")
def pad(node: Node) -> Outputs:
    x, pads, axes = node[0], node.integers(1), node.numbers(3) or range(node[0].rank)
    margins: list[tuple[Integer, Integer]] = [(0, 0)] * x.rank
    for i, axis in enumerate(axes):
        margins[axis] = pads[i], pads[i + len(axes)]
    shape = static(n + sum(margin) for n, margin in zip(x.lengths, margins, strict=True))
    added = tuple_text(tuple_text(greatest(n, 0) for n in margin) for margin in margins)
    fill = f"reshape({node[2]}, ())" if node.has(2) and node[2].shape != (0,) else 0
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")

    def cropped(name: str) -> str:
        ranges = (
            f"{greatest(-before, 0)}:{name}.shape[{i}] - {greatest(-after, 0)}"
            for i, (before, after) in enumerate(margins)
        )
        return f"{name}[{', '.join(ranges) or '...'}]"

    # A negative pad may remove constants that the other end adds. What it removes is not repeated.
    if mode == "constant":
        padded = cropped(node.text.let(f"pad({x}, {added}, constant_values={fill})"))
    else:
        padded = f'pad({cropped(x.name)}, {added}, "{mode}")'
    return node.output(padded, x.dtype, shape)


@rule("Trilu")
def triangle(node: Node) -> Outputs:
    k = f"reshape({node[1]}, ())" if node.has(1) else 0
    return f"{'triu' if node.get('upper') else 'tril'}({node[0]}, {k})"


@rule("DepthToSpace", "SpaceToDepth")
def move_blocks(node: Node) -> Outputs:
    (n, c, h, w), block = node[0].lengths, node.get("blocksize")
    is_dcr = node.get("mode", "DCR") == "DCR"
    if node.operator == "DepthToSpace":
        c = c // block**2
        parts = (n, block, block, c, h, w) if is_dcr else (n, c, block, block, h, w)
        order = (0, 3, 4, 1, 5, 2) if is_dcr else (0, 1, 4, 2, 5, 3)
        lengths = [n, c, h * block, w * block]
    else:
        parts = (n, c, h // block, block, w // block, block)
        order = (0, 3, 5, 1, 2, 4) if is_dcr else (0, 1, 3, 5, 2, 4)
        lengths = [n, c * block**2, h // block, w // block]
    return reshaped(node, f"transpose(reshape({node[0]}, {tuple_text(parts)}), {order})", lengths)
