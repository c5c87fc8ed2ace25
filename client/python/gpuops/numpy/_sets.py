"""Distinct values, and membership."""

from __future__ import annotations

from typing import NamedTuple

from ._array import Array, evaluated, value
from ._dtypes import BOOL, INT64
from ._graph import make, make_items
from ._manipulation import take
from ._requests import UNKNOWN
from ._values import Complex, real_only


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def unique_all(x: Array, /) -> UniqueAllResult:
    source = value(x)
    if isinstance(source, Complex):  # by a number for each distinct pair of parts
        real, imag = (unique_inverse(Array(part)) for part in (source.real, source.imag))
        found = unique_all(real.inverse_indices * imag.values.size + imag.inverse_indices)
        return found._replace(values=take(x, found.indices))
    results = [(UNKNOWN, source.dtype), (UNKNOWN, INT64), (source.shape, INT64), (UNKNOWN, INT64)]
    return UniqueAllResult(*evaluated(make_items("unique_all({0})", (source,), results)))


def unique_counts(x: Array, /) -> UniqueCountsResult:
    if isinstance(source := value(x), Complex):
        found = unique_all(x)
        return UniqueCountsResult(found.values, found.counts)
    results = [(UNKNOWN, source.dtype), (UNKNOWN, INT64)]
    return UniqueCountsResult(*evaluated(make_items("unique_counts({0})", (source,), results)))


def unique_inverse(x: Array, /) -> UniqueInverseResult:
    if isinstance(source := value(x), Complex):
        found = unique_all(x)
        return UniqueInverseResult(found.values, found.inverse_indices)
    results = [(UNKNOWN, source.dtype), (source.shape, INT64)]
    return UniqueInverseResult(*evaluated(make_items("unique_inverse({0})", (source,), results)))


def unique_values(x: Array, /) -> Array:
    if isinstance(source := value(x), Complex):
        return unique_all(x).values
    return evaluated([make("unique_values({0})", (source,), UNKNOWN, source.dtype)])[0]


def unique(x: Array, /) -> Array:
    """Unlike `unique_values`, it gives at most one NaN."""
    source = real_only(value(x), "unique")
    return evaluated([make("unique({0})", (source,), UNKNOWN, source.dtype)])[0]


def isin(x1: Array, x2: Array, /, *, invert: bool = False) -> Array:
    elements, among = (real_only(each, "isin") for each in (value(x1), value(x2)))
    text = f"isin({{0}},{{1}},invert={bool(invert)})"
    return Array(make(text, (elements, among), elements.shape, BOOL))
