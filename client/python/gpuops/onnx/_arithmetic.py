"""Rules for elementwise operators and products."""

from __future__ import annotations

from functools import reduce

import numpy as np

from ..bundles import quote
from ._node import Node, Outputs, rule
from ._values import UnsupportedError, dtype_name, number_text, tuple_text

# Numbers stand for inputs, and words for attributes.
FORMULAS = {
    **{
        name: name.lower() + "({0})"
        for name in """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN
        Log Log1p Relu Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh""".split()  # noqa: SIM905
    },
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "MatMul": "{0} @ {1}",
    "Neg": "-{0}",
    "Reciprocal": "1 / {0}",
    "Round": "rint({0})",
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    **dict.fromkeys(("And", "BitwiseAnd"), "{0} & {1}"),
    **dict.fromkeys(("Or", "BitwiseOr"), "{0} | {1}"),
    **dict.fromkeys(("Xor", "BitwiseXor"), "{0} ^ {1}"),
    **dict.fromkeys(("Not", "BitwiseNot"), "~{0}"),
    "Where": "where({0}, {1}, {2})",
    "IsInf": "isinf({0}) & where({0} > 0, {detect_positive} != 0, {detect_negative} != 0)",
    "Elu": "where({0} < 0, {alpha} * expm1({0}), {0})",
    "Celu": "where({0} < 0, {alpha} * expm1({0} / {alpha}), {0})",
    "Selu": "{gamma} * where({0} > 0, {0}, {alpha} * expm1({0}))",
    "LeakyRelu": "where({0} < 0, {alpha} * {0}, {0})",
    "PRelu": "where({0} < 0, {0} * {1}, {0})",
    "HardSigmoid": "clip({alpha} * {0} + {beta}, 0, 1)",
    "Softsign": "{0} / (1 + abs({0}))",
    "ThresholdedRelu": "where({0} > {alpha}, {0}, 0)",
    "Binarizer": "astype({0} > {threshold}, {0}.dtype)",
}


@rule(*FORMULAS)
def formula(node: Node) -> Outputs:
    attributes = {name: number_text(node.get(name)) for name in node.schema.attributes}
    return FORMULAS[node.operator].format(*node.inputs, **attributes)


@rule("Div")
def divide(node: Node) -> Outputs:
    a, b = node.inputs
    return f"{a} / {b}" if a.is_float else f"({a} - fmod({a}, {b})) // {b}"


@rule("Mod")
def remainder(node: Node) -> Outputs:
    return f"{'fmod' if node.get('fmod') else 'remainder'}({node[0]}, {node[1]})"


@rule("Pow")
def power(node: Node) -> Outputs:
    base, exponent = node[0], node.original(1).constant
    if base.is_float and exponent is not None and exponent.size == 1 and exponent.ndim <= base.rank:
        return f"{base} ** {number_text(exponent.item())}"
    return f"{base} ** {node[1]}"


@rule("BitShift")
def shift(node: Node) -> Outputs:
    return f"{node[0]} {'<<' if node.get('direction') == 'LEFT' else '>>'} {node[1]}"


@rule("Clip")
def clip(node: Node) -> Outputs:
    return f"clip({node[0]}, {node.optional(1)}, {node.optional(2)})"


@rule("Sum", "Mean", "Min", "Max")
def combine(node: Node) -> Outputs:
    function = {"Min": "minimum", "Max": "maximum"}.get(node.operator, "add")
    whole = reduce(lambda a, b: node.text.let(f"{function}({a}, {b})"), map(str, node.inputs))
    return f"{whole} / {len(node.given)}" if node.operator == "Mean" else whole


@rule("Identity", "Dropout")
def identity(node: Node) -> Outputs:
    if node.has(2) and node.constant(2).item():
        raise UnsupportedError("training_mode")
    return [node.original(0), f"ones_like({node[0]}, bool)"]


@rule("Cast", "CastLike")
def cast(node: Node) -> Outputs:
    x, dtype = node.original(0), node.output_type()[0]
    if x.dtype == dtype:
        return x
    if x.constant is not None:
        return node.text.constant(x.constant.astype(dtype))
    return f"{dtype_name(dtype)}({x})"


@rule("Gemm")
def gemm(node: Node) -> Outputs:
    def scaled(term: object, attribute: str) -> str:
        factor = node.get(attribute)
        return f"{term}" if factor == 1 else f"{term} * {number_text(factor)}"

    a, b = (
        f"{node[i]}.mT" if node.get(f"trans{name}") and node[i].rank > 1 else node[i].name
        for i, name in enumerate("AB")
    )
    product = scaled(f"{a} @ {b}", "alpha")
    return f"{product} + {scaled(node[2], 'beta')}" if node.has(2) and node.get("beta") else product


@rule("Einsum")
def einsum(node: Node) -> Outputs:
    return f"einsum({quote(node.get('equation'))}, {', '.join(map(str, node.inputs))})"


def _along_axis(node: Node, index: int) -> str:
    """A scale or a zero point, shaped to broadcast."""
    if node.get("block_size"):
        raise UnsupportedError("block_size")
    if not node.has(index):
        return "0"
    if node[index].shape in ((), (1,)):
        return f"reshape({node[index]}, ())"
    return f"reshape({node[index]}, {tuple_text([-1] + [1] * (node[0].rank - node.axis() - 1))})"


@rule("QuantizeLinear")
def quantize(node: Node) -> Outputs:
    dtype = node.output_type()[0]
    dtype_name(dtype)
    if node.get("precision"):
        raise UnsupportedError("precision")
    rounded = f"f32(rint({node[0]} / {_along_axis(node, 1)})) + {_along_axis(node, 2)}"
    return f"clip({rounded}, {np.iinfo(dtype).min}, {np.iinfo(dtype).max})"


@rule("DequantizeLinear")
def dequantize(node: Node) -> Outputs:
    return f"f32(i64({node[0]}) - {_along_axis(node, 2)}) * {_along_axis(node, 1)}"
