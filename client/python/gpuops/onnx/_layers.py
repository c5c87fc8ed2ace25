"""Rules for activations along an axis, normalisations and attention."""

from __future__ import annotations

import math

import numpy as np

from ._node import Node, Outputs, rule
from ._values import UnsupportedError, number_text, tuple_text, widened


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: Node) -> Outputs:
    x, axis = node[0], node.axis()
    # Before opset 13, these took all axes from `axis` on as one.
    flattens = node.version < 13 and axis != x.rank - 1
    rows = f"reshape({x}, {tuple_text([*x.lengths[:axis], math.prod(x.lengths[axis:])])})"
    rows = node.text.let(rows) if flattens else x.name
    if node.operator == "Hardmax":
        places = f"arange({rows}.shape[{axis}])[:{', None' * (x.rank - axis - 1) * (not flattens)}]"
        # An empty axis has no argmax, so it gets one element. The result stays empty.
        rank = axis + 1 if flattens else x.rank
        margins = (
            f"(0, 1 * ({rows}.shape[{i}] == 0))" if i == axis else (0, 0) for i in range(rank)
        )
        first = f"argmax(pad({rows}, {tuple_text(margins)}), {axis}, keepdims=True)"
        result = f"astype({places} == {first}, {x}.dtype)"
    else:
        result = f"{'softmax' if node.operator == 'Softmax' else 'log_softmax'}({rows}, {axis})"
    return f"reshape({result}, {x}.shape)" if flattens else result


@rule("Gelu")
def gelu(node: Node) -> Outputs:
    is_exact = node.choice("approximate", "none", "tanh") == "none"
    return f"{'gelu' if is_exact else 'gelu_tanh'}({node[0]})"


def _options(node: Node, first_axis: int) -> str:
    axes = tuple_text(range(first_axis, node[0].rank))
    return f"axis={axes}, eps={number_text(node.get('epsilon'))}"


@rule("LayerNormalization")
def layer_norm(node: Node) -> Outputs:
    if node.output_count > 1:
        return None
    return f"layer_norm({node[0]}, {node[1]}, {node.optional(2, 0)}, {_options(node, node.axis())})"


@rule("RMSNormalization")
def rms_norm(node: Node) -> Outputs:
    return node.output(
        f"rms_norm({node[0]}, {node[1]}, {_options(node, node.axis())})",
        node[1].dtype,
        node[0].shape,
    )


def _by_channel(node: Node, vector: object) -> str:
    return f"{vector}[:{', None' * (node[0].rank - 2)}]"


@rule("InstanceNormalization")
def instance_norm(node: Node) -> Outputs:
    weight, bias = _by_channel(node, node[1]), _by_channel(node, node[2])
    return f"layer_norm({node[0]}, {weight}, {bias}, {_options(node, 2)})"


@rule("BatchNormalization")
def batch_norm(node: Node) -> Outputs:
    if node.get("training_mode") or node.output_count > 1:
        raise UnsupportedError("training_mode")
    x, eps = node[0], node.get("epsilon")
    # The statistics keep their dtype, since a variance may not fit a narrow one.
    scale, bias, mean, variance = (node.original(i) for i in range(1, 5))
    if scale.constant is not None and variance.constant is not None:
        root = np.sqrt(variance.constant.astype(np.float64) + eps)
        factor = node.text.constant((scale.constant / root).astype(scale.dtype)).name
    else:
        factor = f"({scale} / sqrt({variance} + {number_text(eps)}))"
    centred = f"({x} - {_by_channel(node, mean)})"
    return f"astype({centred} * {_by_channel(node, factor)} + {_by_channel(node, bias)}, {x}.dtype)"


@rule("LpNormalization")
def lp_norm(node: Node) -> Outputs:
    x, over = node[0], f"axis={node.axis()}, keepdims=True"
    total = f"sum(abs({widened(x)}), {over})"
    norm = node.text.let(total if node.get("p") == 1 else f"norm({x}, {over})")
    return f"astype(where({norm} == 0, 0, {x} / {norm}), {x}.dtype)"


@rule("LRN")
def local_response_norm(node: Node) -> Outputs:
    x, size = node[0], node.get("size")
    alpha, beta, bias = (number_text(node.get(name)) for name in ("alpha", "beta", "bias"))
    squares = f"reshape({widened(x)} ** 2, {x}.shape[:1] + (1, {x}.shape[1], -1))"
    means = f"avg_pool({squares}, ({size}, 1), 1, (({(size - 1) // 2}, {size // 2}), 0))"
    return f"astype({x} / ({bias} + {alpha} * reshape({means}, {x}.shape)) ** {beta}, {x}.dtype)"


@rule("Attention")
def attention(node: Node) -> Outputs:
    queries, keys, values = node[0], node[1], node[2]
    mask = node.original(3) if node.has(3) else None
    is_plain = (
        node.output_count == 1
        and not any(node.given[4:])
        and not node.get("softcap")
        and node.get("left_window_size", -1) == node.get("right_window_size", -1) == -1
        and queries.rank == 4
        and queries.shape[1] == keys.shape[1] is not None
        and queries.dtype == values.dtype
        # ONNX pads a mask that is shorter than the keys.
        and (not mask or (mask.dtype.kind not in "iu" and mask.shape[-1:] == keys.shape[2:3]))
    )
    if not is_plain:
        return None
    scale = node.get("scale")
    options = f"scale={scale and number_text(scale)}, causal={bool(node.get('is_causal'))}"
    return f"attention({queries}, {keys}, {values}, {mask}, {options})"
