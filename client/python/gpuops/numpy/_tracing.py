"""Turns a Python function of arrays into the text and the arrays of a stored function."""

from __future__ import annotations

import inspect
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..bundles import quote
from ._array import Array, value
from ._dtypes import NAMES, DType, as_dtype
from ._nodes import TRACED, Node, Number, Text, in_order
from ._requests import MAX_RESULTS
from ._shapes import as_shape
from ._values import real_only, to_host

# An axis of any length is traced with each of these, and the texts must agree.
_TRIAL_LENGTHS = (10_007, 10_009)

Signature = tuple[tuple[int | None, ...], DType]


class Traced(NamedTuple):
    """In the order of the arguments of `Connection.define` and `bundles.save_function`."""

    expression: str
    parameters: list[str]
    arrays: dict[str, np.ndarray[Any, Any]]


def _signature(given: Any) -> Signature:
    shape, dtype = given if isinstance(given, tuple) else (given.shape, given.dtype)
    as_shape([length or 0 for length in shape])
    if (dtype := as_dtype(dtype)) not in NAMES:
        raise TypeError(f"a stored function takes no {dtype}: pass the parts")
    return tuple(shape), dtype


def _literal(number: Number) -> str:
    return f"({number!r})" if math.isfinite(number) else f"({'-' * (number < 0)}np.{abs(number)})"


class _Trace:
    def __init__(
        self, function: Callable[..., Any], signatures: Sequence[Signature], length: int
    ) -> None:
        self.inputs = [
            Node("", (), tuple(length if n is None else n for n in shape), dtype, TRACED)
            for shape, dtype in signatures
        ]
        returned = function(*map(Array, self.inputs))
        results = returned if isinstance(returned, (tuple, list)) else [returned]
        if not 0 < len(results) <= MAX_RESULTS:
            raise ValueError(f"a function has 1 to {MAX_RESULTS} results, not {len(results)}")
        self.results = [real_only(value(result), "a stored function") for result in results]
        self.constants: list[Node] = []

    def _bind(self, operand: Node | Number) -> str:
        if not isinstance(operand, Node):
            return _literal(operand)
        self.constants.append(operand)
        return f'arrays["c{len(self.constants) - 1}"]'

    def text(self, reads: Sequence[str]) -> str:
        """`reads` has the expression for each parameter."""
        text, own = Text(self._bind), dict(zip(self.inputs, reads, strict=True))
        for node, operands in in_order([*self.inputs, *self.results]):
            if not node.text and node not in own:
                raise ValueError("an array of another trace has no values")
            text.add(node, operands, own.get(node))
        return text.ending_in(self.results)


def _shortest_trace(function: Callable[..., Any], signatures: Sequence[Signature]) -> _Trace:
    """At the least length that the function takes, where a slice such as x[:3] comes out short."""

    def takes(length: int) -> bool:
        try:
            _Trace(function, signatures, length)
        except (IndexError, ValueError):
            return False
        return True

    lengths = range(1, _TRIAL_LENGTHS[0] + 1)
    return _Trace(
        function, signatures, lengths[0 if takes(1) else bisect_left(lengths, True, key=takes)]
    )


def trace_function(function: Callable[..., Any], /, *parameters: Any) -> Traced:
    """Records what `function` does to arrays of these shapes and dtypes.

    A parameter is an array, or a pair of a shape and a dtype. None in a shape is any length.
    """
    signatures = [*map(_signature, parameters)]
    bound = inspect.signature(function).bind(*range(len(signatures)))
    names = []
    for name, given in bound.arguments.items():
        names += [f"{name}{i}" for i in range(len(given))] if isinstance(given, tuple) else [name]
    reads = [
        f"expect(parameters[{quote(name)}],{tuple(-1 if n is None else n for n in shape)},"
        f"{NAMES[dtype]},{quote(name)})"
        for name, (shape, dtype) in zip(names, signatures, strict=True)
    ]
    first, others = _Trace(function, signatures, _TRIAL_LENGTHS[0]), []
    if any(None in shape for shape, _ in signatures):
        others = [
            _Trace(function, signatures, _TRIAL_LENGTHS[1]),
            _shortest_trace(function, signatures),
        ]
    text = first.text(reads)
    arrays = [to_host(node) for node in first.constants]
    for other in others:
        if other.text(reads) != text or not all(
            a is b or to_host(b).tobytes() == array.tobytes()
            for a, b, array in zip(first.constants, other.constants, arrays, strict=True)
        ):
            raise ValueError("what the function does depends on a length that is None: give it")
    return Traced(text, names, {f"c{i}": array for i, array in enumerate(arrays)})
