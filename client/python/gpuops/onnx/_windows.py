"""Rules for operators on images: convolution, pooling and resizing."""

from __future__ import annotations

from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

from ._lengths import static
from ._node import Node, Outputs, rule
from ._values import UnsupportedError, number_text, tuple_text, widened

if TYPE_CHECKING:
    from ._lengths import Integer

MAX_SPATIAL_RANK = 3


def _spatial(node: Node, attribute: str, default: int, each: int = 1) -> list[int]:
    rank = node.original(0).rank - 2
    if rank > MAX_SPATIAL_RANK:
        raise UnsupportedError(f"more than {MAX_SPATIAL_RANK} spatial axes")
    return list(node.get(attribute) or [default] * rank * each)


def _pads(node: Node) -> list[tuple[Integer, Integer]]:
    pads = _spatial(node, "pads", 0, each=2)
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _options(node: Node, pads: list[tuple[Integer, Integer]] | None = None) -> str:
    same = {"SAME_UPPER": '"same"', "SAME_LOWER": '"same_lower"'}.get(node.get("auto_pad"))
    padding = same if same and not pads else tuple_text(map(tuple_text, pads or _pads(node)))
    stride, dilation = (tuple_text(_spatial(node, name, 1)) for name in ("strides", "dilations"))
    return f"stride={stride}, padding={padding}, dilation={dilation}"


@rule("Conv")
def convolve(node: Node) -> Outputs:
    weight, array = node.original(1), node.original(1).constant
    if array is None:
        stored = node[1].name
    else:
        # The daemon wants weights with their channels last, and would else copy them in each run.
        stored = f"moveaxis({node.weight(np.moveaxis(array, 1, -1), node.text.key(weight))}, -1, 1)"
    options = f"{_options(node)}, groups={node.get('group')}"
    return f"conv({node[0]}, {stored}, {node.optional(2)}, {options})"


@rule("ConvTranspose")
def convolve_transposed(node: Node) -> Outputs:
    x, weight, pads, mode = node[0], node[1], _pads(node), node.get("auto_pad")
    strides, dilations = _spatial(node, "strides", 1), _spatial(node, "dilations", 1)
    wanted = node.get("output_shape")
    lengths = [x.lengths[0], weight.lengths[1] * node.get("group")]
    for i, extra in enumerate(_spatial(node, "output_padding", 0)):
        (before, after), length = pads[i], x.lengths[i + 2]
        full = (length - 1) * strides[i] + (weight.lengths[i + 2] - 1) * dilations[i] + 1 + extra
        if wanted or mode.startswith("SAME"):
            total = full - (wanted[i - len(pads)] if wanted else length * strides[i])
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        pads[i] = before, after - extra
        lengths.append(full - before - after)
    # Shape inference departs from the operator's text for "SAME" and for a small output_shape.
    node.shape = static(lengths)
    options = f"{_options(node, pads)}, groups={node.get('group')}"
    return f"conv_transpose({x}, {weight}, {node.optional(2)}, {options})"


@rule("MaxPool", "AveragePool", "LpPool")
def pool(node: Node) -> Outputs:
    x, size = node[0], node.get("kernel_shape")
    rounds_up = bool(node.get("ceil_mode")) and node.get("auto_pad") == "NOTSET"
    options = f"{tuple_text(size)}, {_options(node)}, ceil_mode={rounds_up}"
    if node.get("ceil_mode"):
        # Shape inference counts a last window that starts in the padding, in some opsets.
        node.shape = (*x.shape[:2], *[None] * len(size))
    if node.operator == "MaxPool":
        return f"max_pool({x}, {options})"
    if node.operator == "AveragePool":
        # ONNX's tests and its runtimes disagree on the count of a last window then.
        if rounds_up and node.get("count_include_pad") and max(_spatial(node, "dilations", 1)) > 1:
            raise UnsupportedError("ceil_mode, count_include_pad and dilations together")
        return f"avg_pool({x}, {options}, count_padding={bool(node.get('count_include_pad'))})"
    if rounds_up:
        raise UnsupportedError("ceil_mode")
    p = node.get("p")
    total = f"avg_pool(abs({widened(x)}) ** {p}, {options}) * {np.prod(size)}"
    return f"astype(({total}) ** (1 / {p}), {x}.dtype)"


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def pool_globally(node: Node) -> Outputs:
    x, p = node[0], node.get("p")
    over = f"{tuple_text(range(2, x.rank))}, keepdims=True"
    if p:
        return f"astype(sum(abs({widened(x)}) ** {p}, {over}) ** (1 / {p}), {x}.dtype)"
    return f"{'max' if node.operator == 'GlobalMaxPool' else 'mean'}({x}, {over})"


# Where element `i` of an axis lies in the old one. `exact` is its new length before rounding.
POSITIONS = {
    "half_pixel": "({i} + 0.5) * {old} / {exact} - 0.5",
    "half_pixel_symmetric": "({i} + 0.5 + ({exact} - {new}) / 2) * {old} / {exact} - 0.5",
    "pytorch_half_pixel": "(({i} + 0.5) * {old} / {exact} - 0.5) * ({new} > 1)",
    "tf_half_pixel_for_nn": "({i} + 0.5) * {old} / {exact}",
    "align_corners": "{i} * ({old} - 1) / ({new} - 1 + ({new} == 1))",
    "asymmetric": "{i} * {old} / {exact}",
}
NEAREST = {
    "round_prefer_floor": "ceil({} - 0.5)",
    "round_prefer_ceil": "{}",
    "floor": "floor({})",
    "ceil": "ceil({})",
}


@rule("Resize")
def resize(node: Node) -> Outputs:
    x, lengths = node[0].name, node[0].lengths
    method = node.choice("mode", "nearest", "linear", "cubic")
    position = POSITIONS[node.choice("coordinate_transformation_mode", *POSITIONS)]
    if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("keep_aspect_ratio_policy")
    if method != "nearest" and not node[0].is_float:
        raise UnsupportedError(f"{method} interpolation of integers")
    # The width of a smoothing filter must be a plain number.
    if node.has(3) and node.get("antialias") and node.original(3).known is None:
        node.constant(3)
    sizes = node.integers(3) if node.has(3) else []
    for i, axis in enumerate(node.get("axes") or range(len(lengths))):
        old = lengths[axis]
        scale = Fraction(1 if sizes else node.constant(2)[i].item())
        new = (
            sizes[i] if sizes else old if scale == 1 else old * scale.numerator // scale.denominator
        )
        if new == old and scale == 1:
            continue
        exact = new if sizes else f"({old} * {float(scale)})"
        at = position.format(i=f"arange({new})", old=old, new=new, exact=exact)
        if method == "nearest":
            at = NEAREST[node.choice("nearest_mode", *NEAREST)].format(at)
        stretch = f"1 + ({old} > {exact}) * ({old} / {exact} - 1)" if node.get("antialias") else 1
        options = (
            f"stretch={stretch}, cubic={number_text(node.get('cubic_coeff_a'))}, "
            f"skip_outside={bool(node.get('exclude_outside'))}"
        )
        x = node.text.let(f'interpolate({x}, {at}, {axis}, "{method}", {options})')
        lengths[axis] = new
    node.shape = static(lengths)
    return x
