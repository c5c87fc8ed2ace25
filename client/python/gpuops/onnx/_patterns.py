"""Recognises layers that an exporter has spelt out, at the node that ends them.

As one function a layer takes fewer steps, and computes in f32 between its narrow input and output.
The nodes before are converted as usual, and drop out of the text unless something else reads them.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ._reductions import reduced_axes
from ._values import Value, number_text, tuple_text

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ._node import Node

# A string matches any value, and the same one each time. A number matches that constant.
# A tuple is an operator and its first inputs, a list has alternatives, and a dict names its match.
Pattern: TypeAlias = str | float | tuple[Any, ...] | list[Any] | dict[str, Any]
Found: TypeAlias = dict[str, Value]


def _scalar(value: Value) -> float | None:
    array = value.constant
    return float(array.item()) if array is not None and array.size == 1 else None


def _matches(pattern: Pattern, value: Value | None, found: Found) -> Iterator[Found]:
    if value is None:
        return
    if isinstance(pattern, str):
        if found.get(pattern, value).name == value.name:
            yield found | {pattern: value}
    elif isinstance(pattern, list):
        for alternative in pattern:
            yield from _matches(alternative, value, found)
    elif isinstance(pattern, dict):
        ((name, inner),) = pattern.items()
        for more in _matches(inner, value, found):
            yield from _matches(name, value, more)
    elif isinstance(pattern, tuple):
        if value.source:
            yield from _node_matches(pattern, value.source, found)
    elif (number := _scalar(value)) is not None and math.isclose(number, pattern, rel_tol=1e-4):
        yield found


def _node_matches(pattern: tuple[Any, ...], node: Node, found: Found) -> Iterator[Found]:
    if node.operator != pattern[0]:
        return
    for inputs in (node.given, node.given[::-1])[: 1 + (node.operator in ("Add", "Mul"))]:
        partial = [found]
        for inner, value in zip(pattern[1:], inputs, strict=False):
            partial = [more for each in partial for more in _matches(inner, value, each)]
        yield from partial


def _match(pattern: Pattern, value: Value) -> Found:
    return next(_matches(pattern, value, {}), {})


def _square(x: Pattern) -> Pattern:
    return [("Pow", x, 2.0), ("Mul", x, x)]


def _half_product(curve: Pattern) -> list[Any]:
    """x * (1 + curve) / 2, in any order."""
    factors = itertools.permutations(["x", 0.5, ("Add", 1.0, curve)])
    return [("Mul", a, ("Mul", b, c)) for a, b, c in factors]


def _normalised(x: Pattern) -> list[Any]:
    root = ("Sqrt", ("Add", {"second": ("ReduceMean", _square(x))}, "eps"))
    return [("Div", x, root), ("Mul", x, [("Div", 1.0, root), ("Reciprocal", root)])]


CUBE = [("Pow", "x", 3.0), ("Mul", "x", _square("x"))]
TANH = ("Tanh", ("Mul", math.sqrt(2 / math.pi), ("Add", "x", ("Mul", 0.044715, CUBE))))
ERF = ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))])
BELOW_MAX = ("Sub", "x", {"first": ("ReduceMax", "x")})
LAYERS = {
    "gelu": _half_product(ERF),
    "gelu_tanh": _half_product(TANH),
    "silu": [("Mul", "x", ("Sigmoid", "x"))],
    "layer_norm": _normalised(("Sub", "x", {"first": ("ReduceMean", "x")})),
    "rms_norm": _normalised("x"),
    "log_softmax": [("Sub", BELOW_MAX, ("Log", {"second": ("ReduceSum", ("Exp", BELOW_MAX))}))],
}
SOFTMAX = {"softmax": ("Softmax", "scores")}
WEIGHTS = [SOFTMAX, ("Where", ("IsNaN", SOFTMAX), 0.0, SOFTMAX)]
LINEAR = [("Add", ("MatMul", "x", "weight"), "bias"), ("MatMul", "x", "weight")]
# Adding a score to a number below this leaves that number unchanged.
MASKING = -1e30


def _layer(node: Node, function: str, found: Found) -> str | None:
    x, options = found["x"], ""
    if not x.is_float or any(value and value.rank > x.rank for value in node.given):
        return None
    if reductions := [found[name].source for name in ("first", "second") if name in found]:
        axes = {tuple(reduced_axes(r)) if r and r.get("keepdims") else None for r in reductions}
        if len(axes) > 1 or None in axes:
            return None
        options = f", axis={tuple_text(axes.pop() or ())}"
    if "eps" in found:
        if (eps := _scalar(found["eps"])) is None:
            return None
        options += f", eps={number_text(eps)}"
    return f"{function}({node.narrowed(x)}{options})"


def _unscaled(value: Value) -> tuple[Value, float]:
    for operator in "Mul", "Div":
        for found in _matches((operator, "x", "factor"), value, {}):
            factor = _scalar(found["factor"])
            if factor and found["x"].rank == value.rank:
                inner, scale = _unscaled(found["x"])
                return inner, scale * factor if operator == "Mul" else scale / factor
    return value, 1


def _unmasked(scores: Value, depth: int = 0) -> tuple[Value, str | None] | None:
    """The scaled product under the masks, and the text of one mask that stands for them all."""
    if _match(("MatMul", "queries"), _unscaled(scores)[0]):
        return scores, None
    masked = [
        ("Add", "rest", "mask"),
        ("Where", "seen", "rest", "low"),
        ("Where", "hidden", "low", "rest"),
    ]
    for found in _matches(masked, scores, {}) if depth < 3 else ():
        low = _scalar(found["low"]) if "low" in found else -math.inf
        inner = _unmasked(found["rest"], depth + 1)
        if not inner or low is None or not low < MASKING or found["rest"].rank != scores.rank:
            continue
        product, mask = inner
        if "mask" in found:
            return product, f"{mask} + {found['mask']}" if mask else found["mask"].name
        seen = found.get("seen") or f"~{found['hidden']}"
        kept = mask or f"zeros((), {found['low']}.dtype)"
        return product, f"where({seen}, {kept}, {found['low']})"
    return None


def _join_projections(node: Node, operands: list[Value]) -> None:
    """Where queries, keys and values are linear in one input, one product gives them all."""
    groups = defaultdict(list)
    for value in operands:
        while found := _match([("Reshape", "x"), ("Transpose", "x")], value):
            value = found["x"]
        found = _match(LINEAR, value)
        weight = found["weight"].constant if found else None
        if weight is None or weight.ndim != 2:
            continue
        bias = (
            found["bias"].constant if "bias" in found else np.zeros(weight.shape[1], weight.dtype)
        )
        if bias is not None and bias.shape == weight.shape[1:]:
            groups[found["x"]].append((value, weight, bias))
    for x, members in groups.items():
        values, weights, biases = zip(*members, strict=True)
        if len({value.name for value in values}) < max(len(values), 2):
            continue
        matrix = node.weight(np.concatenate(weights, 1), "projections.weight")
        vector = node.weight(np.concatenate(biases), "projections.bias")
        cuts = tuple_text(itertools.accumulate(map(len, biases[:-1])))
        parts = node.text.let(f"split({node.narrowed(x)} @ {matrix} + {vector}, {cuts}, -1)")
        for i, value in enumerate(values):
            node.text.redefine(value.name, f"{parts}[{i}]")


def _attention(node: Node) -> str | None:
    found, values = _match(WEIGHTS, node.original(0)), node.original(1)
    softmax = found["softmax"].source if found else None
    if not softmax or softmax.axis() != found["scores"].rank - 1:
        return None
    if not (unmasked := _unmasked(found["scores"])):
        return None
    product, scale = _unscaled(unmasked[0])
    factors = _match(("MatMul", "queries", "columns"), product)
    queries, query_scale = _unscaled(factors["queries"])
    columns, key_scale = _unscaled(factors["columns"])
    if min(queries.rank, columns.rank, values.rank) < 2:
        return None
    _join_projections(node, [queries, columns, values])
    q, k, v = map(node.narrowed, (queries, columns, values))
    mask, factor = unmasked[1], number_text(scale * query_scale * key_scale)
    return f"attention({q}, {k}.mT, {v}, {mask}, scale={factor})"


def recognise(node: Node) -> str | None:
    if node.operator == "MatMul":
        return _attention(node)
    for function, patterns in LAYERS.items():
        for pattern in patterns:
            for found in _node_matches(pattern, node, {}):
                if text := _layer(node, function, found):
                    return text
    return None
