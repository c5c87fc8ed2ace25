"""Arithmetic on lengths, of which some are known at conversion and others only in the daemon."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from collections.abc import Iterable

Shape: TypeAlias = tuple[int | None, ...]  # None is a length that only the daemon knows


@dataclass(frozen=True)
class Length:
    """An integer that only the daemon knows, such as the length of a dynamic axis."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: Integer) -> Length:
        return Length(f"({self} + {other})")

    def __sub__(self, other: Integer) -> Length:
        return Length(f"({self} - {other})")

    def __rsub__(self, other: Integer) -> Length:
        return Length(f"({other} - {self})")

    def __mul__(self, other: Integer) -> Length:
        return Length(f"({self} * {other})")

    def __floordiv__(self, other: Integer) -> Length:
        return Length(f"({self} // {other})")

    def __neg__(self) -> Length:
        return 0 - self

    __radd__ = __add__
    __rmul__ = __mul__


Integer: TypeAlias = int | Length


def compare(a: Integer, symbol: Literal["==", "<", ">"], b: Integer) -> Integer:
    if isinstance(a, Length) or isinstance(b, Length):
        return Length(f"({a} {symbol} {b})")
    return {"==": a == b, "<": a < b, ">": a > b}[symbol]


def choose(condition: Integer, a: Integer, b: Integer) -> Integer:
    if isinstance(condition, Length):
        return condition * a + (1 - condition) * b
    return a if condition else b


def greatest(a: Integer, b: Integer) -> Integer:
    return choose(compare(a, ">", b), a, b)


def static(lengths: Iterable[Integer]) -> Shape:
    return tuple(n if isinstance(n, int) and n >= 0 else None for n in lengths)
