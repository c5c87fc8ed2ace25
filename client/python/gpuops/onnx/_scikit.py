"""Rules for the operators of ai.onnx.ml that scikit-learn's linear models and MLPs export to."""

from __future__ import annotations

import numpy as np

from ._node import Node, Outputs, rule
from ._values import UnsupportedError, Value

FLOAT = np.dtype(np.float32)
TRANSFORMS = {"NONE": "{}", "LOGISTIC": "sigmoid({})", "SOFTMAX": "softmax({})"}


def _floats(node: Node, attribute: str, default: float) -> str:
    return node.weight(np.array(node.get(attribute) or [default], FLOAT), attribute).name


def _scores(node: Node, count: int) -> str:
    weights = np.array(node.get("coefficients"), FLOAT).reshape(count, -1)
    rows = f"astype({node[0]}, f32){'[None]' * (node[0].rank == 1)}"
    product = f"{rows} @ {node.text.constant(weights, 'coefficients')}.T"
    return node.text.let(f"{product} + {_floats(node, 'intercepts', 0)}")


def _transformed(node: Node, scores: str, count: int) -> Value:
    text = TRANSFORMS[node.choice("post_transform", *TRANSFORMS)].format(scores)
    return node.output(text, FLOAT, (node[0].shape[0] if node[0].rank > 1 else 1, count))


@rule("LinearRegressor")
def regress(node: Node) -> Outputs:
    return _transformed(node, _scores(node, node.get("targets")), node.get("targets"))


@rule("LinearClassifier")
def classify(node: Node) -> Outputs:
    labels = node.get("classlabels_ints")
    if not labels:
        raise UnsupportedError("labels that are text")
    if len(node.get("intercepts", labels)) != len(labels):
        raise UnsupportedError("one score for two classes")
    scores = _scores(node, len(labels))
    chances = _transformed(node, scores, len(labels))
    best = f"take({node.text.constant(np.array(labels), 'labels')}, argmax({scores}, 1))"
    return [node.output(best, np.dtype(np.int64), chances.shape[:1]), chances]


@rule("Scaler")
def scale(node: Node) -> Outputs:
    scaled = f"({node[0]} - {_floats(node, 'offset', 0)}) * {_floats(node, 'scale', 1)}"
    return node.output(scaled, FLOAT, node[0].shape)


@rule("Normalizer")
def normalise(node: Node) -> Outputs:
    x, norms = node[0], {"MAX": "max({}, ", "L1": "sum(abs({}), ", "L2": "norm({}, "}
    norm = node.text.let(norms[node.choice("norm", *norms)].format(x) + "axis=-1, keepdims=True)")
    return node.output(f"where({norm} == 0, {x}, {x} / {norm})", FLOAT, x.shape)


@rule("ZipMap")
def zip_map(node: Node) -> Outputs:
    """A function gives arrays, so the scores stay a matrix, with a column for each class."""
    return node.original(0)
