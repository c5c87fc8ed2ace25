"""Rules for operators that reduce, accumulate or rank along axes."""

from __future__ import annotations

import numpy as np

from ._node import Node, Outputs, rule
from ._values import Value, number_text, tuple_text, widened

REDUCTIONS = {
    "ReduceSum": "sum({x}, {over})",
    "ReduceMean": "mean({x}, {over})",
    "ReduceProd": "prod({x}, {over})",
    "ReduceMax": "max({x}, {over})",
    "ReduceMin": "min({x}, {over})",
    "ReduceL1": "sum(abs({x}), {over})",
    "ReduceL2": "norm({x}, {over})",
    "ReduceSumSquare": "sum({x} * {x}, {over})",
}


def reduced_axes(node: Node) -> list[int]:
    rank, axes = node.original(0).rank, node.numbers(1, "axes")
    if not axes:
        return [] if node.get("noop_with_empty_axes") else list(range(rank))
    return sorted({axis + rank if axis < 0 else axis for axis in axes})


def _limits(x: Value) -> tuple[float, float]:
    if x.is_float:
        return -np.inf, np.inf
    return (0, 1) if x.dtype == np.bool_ else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


@rule(*REDUCTIONS, "ReduceLogSum", "ReduceLogSumExp")
def reduction(node: Node) -> Outputs:
    x, axes, keeps = node[0], reduced_axes(node), bool(node.get("keepdims"))
    node.shape = tuple(
        1 if i in axes else n for i, n in enumerate(x.shape) if keeps or i not in axes
    )
    over = f"axis={tuple_text(axes)}, keepdims={keeps}"
    if node.operator in ("ReduceMax", "ReduceMin"):
        lowest, highest = _limits(x)
        over += f", initial={number_text(lowest if node.operator == 'ReduceMax' else highest)}"
    if node.operator in REDUCTIONS:
        return REDUCTIONS[node.operator].format(x=x, over=over)
    wide = node.text.let(widened(x))
    if node.operator == "ReduceLogSum":
        return f"astype(log(sum({wide}, {over})), {x}.dtype)"
    largest = node.text.let(f"max({wide}, {tuple_text(axes)}, keepdims=True, initial=-np.inf)")
    largest = node.text.let(f"where(isfinite({largest}), {largest}, 0)")
    return f"astype(log(sum(exp({wide} - {largest}), {over})) + sum({largest}, {over}), {x}.dtype)"


@rule("ArgMax", "ArgMin")
def arg_extreme(node: Node) -> Outputs:
    x, axis, function = node[0], node.axis(), node.operator.lower()
    over = f"{axis}, keepdims={bool(node.get('keepdims'))}"
    if node.get("select_last_index"):
        return f"{x.lengths[axis] - 1} - {function}(flip({x}, {axis}), {over})"
    return f"{function}({x}, {over})"


@rule("CumSum")
def running_sum(node: Node) -> Outputs:
    x, axis = node[0], int(node.constant(1).item()) % node[0].rank
    flipped = axis if node.get("reverse") else "()"
    terms = f"flip({x}, {flipped})"
    if node.get("exclusive"):
        margins = tuple_text((int(i == axis), 0) for i in range(x.rank))
        terms = f"pad({terms}, {margins})[{':, ' * axis}:-1]"
    return f"flip(cumsum({terms}, {axis}), {flipped})"


@rule("TopK")
def top(node: Node) -> Outputs:
    x, (k,), axis = node[0], node.integers(1), node.axis()
    node.shape = (*x.shape[:axis], k if isinstance(k, int) else None, *x.shape[axis + 1 :])
    best = node.text.let(f"topk({x}, {k}, {axis}, {bool(node.get('largest'))})")
    return [f"{best}[0]", f"{best}[1]"]
