"""The standard's Fourier transform extension."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ._array import Array, as_array, value
from ._creation import arange
from ._device import Device
from ._dtypes import COMPLEX64, FLOAT64, as_dtype, part_dtype, solver_dtype
from ._graph import make
from ._manipulation import roll
from ._shapes import Axes, as_axes, integers
from ._values import Complex, cast, pack, real_only, unpack

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Norm = Literal["backward", "ortho", "forward"] | None
Lengths = Sequence[int] | None

_OPPOSITE: dict[Norm, Norm] = {
    None: "forward",
    "backward": "forward",
    "ortho": "ortho",
    "forward": "backward",
}


def _checked(norm: Norm) -> Norm:
    if norm not in _OPPOSITE:
        raise ValueError(f"norm is 'backward', 'ortho' or 'forward', not {norm!r}")
    return norm


def _transform(name: str, x: Array, s: Lengths, axes: Lengths, norm: Norm) -> Array:
    source = value(x)
    shape = [*source.shape]
    along = as_axes(range(-len(s), 0) if axes is None and s is not None else axes, len(shape))
    usual = [shape[axis] for axis in along]
    if name == "irfftn" and along:
        usual[-1] = 2 * (usual[-1] - 1)
    given = usual if s is None else integers(s)
    if len(given) != len(along):
        raise ValueError(f"lengths {s} do not fit axes {axes}")
    lengths = tuple(shape[axis] if n == -1 else n for n, axis in zip(given, along, strict=True))
    if min(lengths, default=1) < 1 or (not along and "r" in name):
        raise ValueError(f"{name} cannot have the lengths {lengths}")
    for axis, length in zip(along, lengths, strict=True):
        shape[axis] = length
    dtype = solver_dtype(source.dtype)
    if name == "rfftn":
        shape[along[-1]] = lengths[-1] // 2 + 1
        source = cast(real_only(source, "rfft"), dtype)
    else:
        source = cast(source, np.promote_types(dtype, COMPLEX64))
    if not along:
        return Array(source)
    operand = pack(source) if isinstance(source, Complex) else source
    text = f"{name}({{0}},{lengths},{along},{_checked(norm)!r})"
    if name == "irfftn":
        return Array(make(text, (operand,), tuple(shape), part_dtype(dtype)))
    return Array(unpack(make(text, (operand,), (*shape, 2), part_dtype(dtype))))


def _along(name: str, x: Array, n: int | None, axis: int, norm: Norm) -> Array:
    if n is not None and n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    return _transform(name, x, None if n is None else [n], [axis], norm)


def fft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return _along("fftn", x, n, axis, norm)


def ifft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return _along("ifftn", x, n, axis, norm)


def rfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return _along("rfftn", x, n, axis, norm)


def irfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return _along("irfftn", x, n, axis, norm)


def hfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return irfft(as_array(x).conj(), n, axis, _OPPOSITE[_checked(norm)])


def ihfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return rfft(x, n, axis, _OPPOSITE[_checked(norm)]).conj()


def fftn(x: Array, /, s: Lengths = None, axes: Lengths = None, norm: Norm = "backward") -> Array:
    return _transform("fftn", x, s, axes, norm)


def ifftn(x: Array, /, s: Lengths = None, axes: Lengths = None, norm: Norm = "backward") -> Array:
    return _transform("ifftn", x, s, axes, norm)


def rfftn(x: Array, /, s: Lengths = None, axes: Lengths = None, norm: Norm = "backward") -> Array:
    return _transform("rfftn", x, s, axes, norm)


def irfftn(x: Array, /, s: Lengths = None, axes: Lengths = None, norm: Norm = "backward") -> Array:
    return _transform("irfftn", x, s, axes, norm)


def fft2(x: Array, /, s: Lengths = None, axes: Lengths = (-2, -1), norm: Norm = None) -> Array:
    return fftn(x, s, axes, norm)


def ifft2(x: Array, /, s: Lengths = None, axes: Lengths = (-2, -1), norm: Norm = None) -> Array:
    return ifftn(x, s, axes, norm)


def rfft2(x: Array, /, s: Lengths = None, axes: Lengths = (-2, -1), norm: Norm = None) -> Array:
    return rfftn(x, s, axes, norm)


def irfft2(x: Array, /, s: Lengths = None, axes: Lengths = (-2, -1), norm: Norm = None) -> Array:
    return irfftn(x, s, axes, norm)


def _frequencies(cycles: Array, n: int, d: float, dtype: Any) -> Array:
    if operator.index(n) < 1 or (wanted := as_dtype(dtype, FLOAT64)).kind != "f":
        raise ValueError(f"there are no frequencies of {n} samples in dtype {dtype}")
    return (cycles * (1 / (n * d))).astype(wanted)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: Device | None = None) -> Array:
    return _frequencies(ifftshift(arange(n, device=device) - n // 2), n, d, dtype)


def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: Any = None, device: Device | None = None
) -> Array:
    return _frequencies(arange(n // 2 + 1, device=device), n, d, dtype)


def _shifted(x: Array, axes: Axes | Lengths, sign: int) -> Array:
    x = as_array(x)
    along = as_axes(axes, x.ndim)
    return roll(x, [sign * (x.shape[axis] // 2) for axis in along], along) if along else x.copy()


def fftshift(x: Array, /, axes: Axes | Lengths = None) -> Array:
    return _shifted(x, axes, 1)


def ifftshift(x: Array, /, axes: Axes | Lengths = None) -> Array:
    return _shifted(x, axes, -1)
