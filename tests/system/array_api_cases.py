"""Random arguments for each function of the array API standard, and the check of a result."""

import dataclasses

import array_api_strict as strict
import numpy as np

strict.set_array_api_strict_flags(api_version="2024.12")

SIGNED, UNSIGNED = ["i1", "i2", "i4", "i8"], ["u1", "u2", "u4", "u8"]
BOOL, FLOAT, COMPLEX = ["?"], ["f4", "f8"], ["c8", "c16"]
INTEGER, INEXACT = SIGNED + UNSIGNED, FLOAT + COMPLEX
REAL, NUMBER = INTEGER + FLOAT, INTEGER + INEXACT
ANY = BOOL + NUMBER
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 2.5, np.inf, -np.inf, np.nan]


def taking(names, dtypes):
    return dict.fromkeys(names.split(), dtypes)


UNARY = {
    **taking("abs conj negative positive real round sign square", NUMBER),
    **taking("isfinite isinf isnan", NUMBER),
    **taking("acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh", INEXACT),
    **taking("exp expm1 log log1p log2 log10 reciprocal sqrt", INEXACT),
    **taking("ceil floor trunc", REAL),
    "bitwise_invert": BOOL + INTEGER,
    "imag": COMPLEX,
    "logical_not": BOOL,
    "signbit": FLOAT,
}
BINARY = {
    **taking("add multiply pow subtract", NUMBER),
    **taking("atan2 copysign hypot logaddexp nextafter", FLOAT),
    **taking("bitwise_and bitwise_or bitwise_xor", BOOL + INTEGER),
    **taking("bitwise_left_shift bitwise_right_shift", INTEGER),
    **taking("floor_divide remainder maximum minimum", REAL),
    **taking("greater greater_equal less less_equal", REAL),
    **taking("logical_and logical_or logical_xor", BOOL),
    **taking("equal not_equal", ANY),
    "divide": INEXACT,
}


class Draw:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def flag(self):
        return self.pick(False, True)

    def dtype(self, among=ANY):
        return np.dtype(self.pick(*among))

    def partner(self, dtype, among=ANY):
        """A dtype that the standard promotes with this one."""
        family = INEXACT if dtype.kind in "fc" else BOOL if dtype.kind == "b" else INTEGER
        other = self.dtype([code for code in among if code in family])
        return dtype if dtype.kind in "iu" and np.result_type(dtype, other).kind == "f" else other

    def shape(self, least_rank=0, least=0, most_rank=3):
        rank = self.int(least_rank, most_rank)
        return tuple(max(self.pick(0, 1, 1, 2, 2, 3, 3, 4, 5, 7), least) for _ in range(rank))

    def broadcastable(self, shape):
        return tuple(self.pick(n, n, 1) for n in shape[self.int(0, len(shape)) :])

    def array(self, among=ANY, shape=None, least_rank=0, least=0, special=False):
        dtype = among if isinstance(among, np.dtype) else self.dtype(among)
        shape = self.shape(least_rank, least) if shape is None else shape
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            limits = (low, high) if special and self.flag() else (max(low, -5), 5)
            return self.rng.integers(*limits, shape, dtype, endpoint=True)
        values = self.rng.normal(size=(2, *shape)) * 2
        if special and dtype.kind == "f":
            chosen = self.rng.random(values.shape) < 0.3
            values = np.where(chosen, self.rng.choice(SPECIAL, values.shape), values)
        return np.asarray(values[0] + 1j * values[1] if dtype.kind == "c" else values[0], dtype)

    def scalar(self, dtype):
        return self.array(dtype, ()).item()

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def axes(self, rank, least=0):
        chosen = self.rng.permutation(rank)[: self.int(least, rank)]
        return tuple(int(axis) - rank * self.flag() for axis in chosen)

    def any_axes(self, rank):
        return self.pick(None, self.axes(rank), self.axis(rank) if rank else None)

    def matrices(self, square=False, among=INEXACT, least=1):
        """Well conditioned."""
        rows = self.int(least, 5)
        columns = rows if square else self.int(least, 5)
        x = self.array(among, (*self.shape(most_rank=2), rows, columns))
        return x + 12 * np.eye(rows, columns, dtype=x.dtype)

    def hermitian(self):
        x = self.matrices(square=True)
        return x @ x.conj().mT / 100

    def index(self, shape, arrays=False):
        if arrays:
            common = self.shape(most_rank=2)
            picks = [self.rng.integers(-n, n, self.broadcastable(common)) for n in shape]
            return tuple(
                self.pick(pick, pick, self.axis(n)) for pick, n in zip(picks, shape, strict=True)
            )
        items = []
        for n in shape:
            ends = [self.pick(None, self.axis(n)) if n else None for _ in range(2)]
            part = slice(*ends, self.pick(None, None, 1, 2, -1, -2))
            items.append(self.pick(part, part, slice(None), self.axis(n) if n else part))
        if self.flag():
            start = self.int(0, len(items))
            items[start : self.int(start, len(items))] = [...]
        if self.flag():
            items.insert(self.int(0, len(items)), None)
        return tuple(items)


@dataclasses.dataclass
class Call:
    args: tuple
    options: dict


def call(*args, **options):
    return Call(args, options)


CASES = {}


def case(names):
    def register(function):
        CASES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@case(" ".join(UNARY))
def _(d, name):
    return call(d.array(UNARY[name], special=True))


@case(" ".join(BINARY))
def _(d, name):
    a = d.array(BINARY[name], special=True)
    b = d.array(d.partner(a.dtype, BINARY[name]), d.broadcastable(a.shape), special=True)
    if "shift" in name or (name == "pow" and a.dtype.kind in "iu"):
        return call(a, d.pick(np.asarray(b % 7), d.int(0, 6)))
    b = d.pick(b, b, d.scalar(a.dtype))
    return call(a, b) if d.flag() else call(b, a)


@case("clip")
def _(d, name):
    x = d.array(REAL, special=True)
    low, high = (d.array(x.dtype, d.broadcastable(x.shape)) for _ in range(2))
    low, high = np.asarray(np.minimum(low, 1)), np.asarray(np.maximum(high, 2))
    return call(x, min=d.pick(None, 1, low), max=d.pick(None, 2, high))


@case("where")
def _(d, name):
    a = d.array(special=True)
    b = d.pick(d.array(d.partner(a.dtype), d.broadcastable(a.shape)), d.scalar(a.dtype))
    return call(d.array(BOOL, d.broadcastable(a.shape)), *d.pick((a, b), (b, a)))


@case("arange")
def _(d, name):
    if d.flag():
        ends = d.int(-9, 9), d.pick(None, d.int(-20, 20)), d.pick(1, 3, -2)
        return call(*ends, dtype=d.pick(None, d.dtype(SIGNED + FLOAT)))
    return call(
        d.int(-9, 9) / 4, d.int(-9, 9), d.pick(0.3, -0.7), dtype=d.pick(None, d.dtype(FLOAT))
    )


@case("linspace")
def _(d, name):
    dtype = d.dtype(INEXACT)
    ends = d.scalar(dtype), d.scalar(dtype)
    return call(*ends, d.int(0, 9), dtype=d.pick(None, dtype), endpoint=d.flag())


@case("asarray")
def _(d, name):
    x = d.array(special=True)
    return d.pick(call(x, copy=True), call(x.tolist(), dtype=x.dtype), call(d.array().tolist()))


@case("from_dlpack")
def _(d, name):
    return call(d.array())


@case("astype")
def _(d, name):
    x = d.array()
    dtype = d.dtype(COMPLEX if x.dtype.kind == "c" else ANY)
    return call(np.asarray(abs(x)) if x.dtype.kind == "f" else x, dtype, copy=d.flag())


@case("empty ones zeros")
def _(d, name):
    return call(d.pick(d.shape(), 3), dtype=d.pick(None, d.dtype()))


@case("empty_like ones_like zeros_like")
def _(d, name):
    return call(d.array(), dtype=d.pick(None, d.dtype()))


@case("full full_like")
def _(d, name):
    x = d.array()
    return call(x.shape if name == "full" else x, d.scalar(x.dtype), dtype=d.pick(None, x.dtype))


@case("eye")
def _(d, name):
    return call(d.int(0, 4), d.pick(None, 0, 3), k=d.int(-4, 4), dtype=d.pick(None, d.dtype()))


@case("meshgrid")
def _(d, name):
    dtype = d.dtype(NUMBER)
    lines = [d.array(dtype, (d.int(0, 4),)) for _ in range(d.int(0, 3))]
    return call(*lines, indexing=d.pick("xy", "ij"))


@case("tril triu")
def _(d, name):
    return call(d.array(least_rank=2, special=True), k=d.int(-3, 3))


@case("broadcast_arrays")
def _(d, name):
    shape = d.shape()
    return call(*(d.array(shape=d.broadcastable(shape)) for _ in range(d.int(1, 3))))


@case("broadcast_to")
def _(d, name):
    shape = d.shape()
    return call(d.array(shape=d.broadcastable(shape)), shape)


@case("can_cast result_type")
def _(d, name):
    x = d.array()
    return call(d.pick(x, x.dtype), d.partner(x.dtype))


@case("finfo iinfo")
def _(d, name):
    x = d.array(INEXACT if name == "finfo" else INTEGER)
    return call(d.pick(x, x.dtype))


@case("isdtype")
def _(d, name):
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "numeric", d.dtype()]
    kinds += ["real floating", "complex floating"]
    return call(d.dtype(), d.pick(d.pick(*kinds), (d.pick(*kinds), d.pick(*kinds))))


@case("concat stack")
def _(d, name):
    x = d.array(least_rank=1)
    axis = d.axis(x.ndim + (name == "stack"))
    others = []
    for _ in range(d.pick(0, 1, 1, 2, 3, 70)):
        shape = [*x.shape]
        if name == "concat":
            shape[axis] = d.int(0, 3)
        others.append(d.array(x.dtype if others else d.partner(x.dtype), shape))
    return call([x, *others], axis=axis if name == "stack" else d.pick(axis, axis, None))


@case("expand_dims")
def _(d, name):
    x = d.array()
    return call(x, axis=d.axis(x.ndim + 1))


@case("flip")
def _(d, name):
    x = d.array()
    return call(x, axis=d.any_axes(x.ndim))


@case("moveaxis")
def _(d, name):
    x = d.array()
    count = d.int(0, x.ndim)
    return call(x, d.axes(x.ndim, x.ndim)[:count], d.axes(x.ndim, x.ndim)[:count])


@case("permute_dims")
def _(d, name):
    x = d.array()
    return call(x, d.axes(x.ndim, x.ndim))


@case("repeat")
def _(d, name):
    x = d.array(least_rank=1)
    axis = d.pick(None, d.axis(x.ndim))
    counts = d.rng.integers(0, 4, d.pick(1, x.size if axis is None else x.shape[axis]))
    return call(x, d.pick(d.int(0, 3), counts), axis=axis)


@case("reshape")
def _(d, name):
    x = d.array()
    shape = [*x.shape[::-1], 1]
    return call(x, d.pick((x.size,), tuple(shape), (*shape[1:], -1)), copy=d.pick(None, True))


@case("roll")
def _(d, name):
    x = d.array(least_rank=1)
    axes = d.axes(x.ndim, 1)
    shifts = tuple(d.int(-9, 9) for _ in axes)
    shift, axis = d.pick((shifts, axes), (shifts[0], axes), (shifts[0], axes[0]), (shifts[0], None))
    return call(x, shift, axis=axis)


@case("squeeze")
def _(d, name):
    x = d.array()
    return call(x, tuple(axis for axis, n in enumerate(x.shape) if n == 1 and d.flag()))


@case("tile")
def _(d, name):
    return call(d.array(), d.shape())


@case("unstack")
def _(d, name):
    x = d.array(least_rank=1)
    return call(x, axis=d.axis(x.ndim))


@case("take take_along_axis")
def _(d, name):
    x = d.array(least_rank=1, least=1)
    axis = d.axis(x.ndim)
    shape = [d.pick(n, 1) for n in x.shape]
    shape[axis] = d.int(0, 4)
    indices = d.rng.integers(
        -x.shape[axis], x.shape[axis], shape[axis] if name == "take" else shape
    )
    return call(x, indices.astype(d.dtype(SIGNED)), axis=axis)


@case("argmax argmin")
def _(d, name):
    x = d.array(REAL, least_rank=1, special=True)
    return call(x, axis=d.pick(None, d.axis(x.ndim)), keepdims=d.flag())


@case("all any count_nonzero max min mean sum prod std var")
def _(d, name):
    among = dict(max=REAL, min=REAL, mean=INEXACT, sum=NUMBER, prod=NUMBER, std=FLOAT, var=FLOAT)
    x = d.array(among.get(name, ANY), special=d.flag())
    options = {"axis": d.any_axes(x.ndim), "keepdims": d.flag()}
    if name in ("sum", "prod"):
        options["dtype"] = d.pick(None, np.promote_types(x.dtype, d.partner(x.dtype)))
    if name in ("std", "var"):
        options["correction"] = d.pick(0, 0.5)
    return call(x, **options)


@case("cumulative_sum cumulative_prod")
def _(d, name):
    x = d.array(NUMBER, least_rank=1, special=d.flag())
    axis = None if x.ndim == 1 and d.flag() else d.axis(x.ndim)
    dtype = d.pick(None, np.promote_types(x.dtype, d.partner(x.dtype)))
    return call(x, axis=axis, dtype=dtype, include_initial=d.flag())


@case("diff")
def _(d, name):
    x = d.array(NUMBER, least_rank=1)
    ends = {end: d.pick(None, d.array(x.dtype, x.shape)) for end in ("prepend", "append")}
    return call(x, axis=d.axis(x.ndim), n=d.int(1, 3), **ends)


@case("nonzero unique_all unique_counts unique_inverse unique_values")
def _(d, name):
    x = d.array(least_rank=1, special=True)
    return call(x.round() if x.dtype.kind in "fc" else x)


@case("searchsorted")
def _(d, name):
    x = d.array(REAL, (d.int(0, 9),), special=True)
    keys, side = d.array(x.dtype, special=True), d.pick("left", "right")
    return d.pick(call(np.sort(x), keys, side=side), call(x, keys, side=side, sorter=np.argsort(x)))


@case("sort argsort")
def _(d, name):
    x = d.array(REAL, least_rank=1, special=True)
    return call(x, axis=d.axis(x.ndim), descending=d.flag())


@case("matmul linalg.matmul")
def _(d, name):
    batch, inner = d.shape(most_rank=2), d.int(0, 4)
    a = d.array(NUMBER, d.pick((inner,), (*d.broadcastable(batch), d.int(0, 4), inner)))
    shape = d.pick((inner,), (*d.broadcastable(batch), inner, d.int(0, 4)))
    return call(a, d.array(d.partner(a.dtype), shape))


@case("matrix_transpose linalg.matrix_transpose")
def _(d, name):
    return call(d.array(least_rank=2))


@case("tensordot linalg.tensordot")
def _(d, name):
    a = d.array(NUMBER)
    count = d.int(0, a.ndim)
    left = d.pick(range(a.ndim - count, a.ndim), d.axes(a.ndim, a.ndim)[:count])
    b = d.array(d.partner(a.dtype), (*(a.shape[axis] for axis in left), *d.shape(most_rank=1)))
    return call(a, b, axes=count if isinstance(left, range) else (left, tuple(range(count))))


@case("vecdot linalg.vecdot linalg.cross")
def _(d, name):
    before, after = d.shape(most_rank=1), d.shape(most_rank=1)
    length = 3 if name == "linalg.cross" else d.int(0, 4)
    a = d.array(NUMBER, (*before, length, *after))
    b = d.array(d.partner(a.dtype), (*d.broadcastable(before), length, *after))
    return call(a, b, axis=-1 - len(after))


@case("linalg.outer")
def _(d, name):
    a = d.array(NUMBER, (d.int(0, 4),))
    return call(a, d.array(d.partner(a.dtype), (d.int(0, 4),)))


@case("linalg.diagonal linalg.trace")
def _(d, name):
    return call(d.array(NUMBER, least_rank=2), offset=d.int(-3, 3))


@case("linalg.cholesky")
def _(d, name):
    return call(d.hermitian(), upper=d.flag())


@case("linalg.eigh linalg.eigvalsh")
def _(d, name):
    return call(d.hermitian())


@case("linalg.det linalg.slogdet linalg.inv")
def _(d, name):
    return call(d.matrices(square=True, least=0))


@case("linalg.matrix_power")
def _(d, name):
    return call(d.matrices(square=True) / 12, d.int(-3, 6))


@case("linalg.solve")
def _(d, name):
    a = d.matrices(square=True)
    rows = a.shape[-1]
    shape = d.pick((rows,), (*d.broadcastable(a.shape[:-2]), rows, d.int(1, 3)))
    return call(a, d.array(INEXACT, shape))


@case("linalg.matrix_rank linalg.pinv")
def _(d, name):
    x = d.matrices()
    x[..., d.int(0, 5) :] = 0
    return call(x, rtol=d.pick(None, 1e-4, np.full(x.shape[:-2], 1e-4, x.real.dtype)))


@case("linalg.qr")
def _(d, name):
    return call(d.matrices(), mode=d.pick("reduced", "complete"))


@case("linalg.svd linalg.svdvals")
def _(d, name):
    return call(d.matrices(), **({"full_matrices": d.flag()} if name == "linalg.svd" else {}))


@case("linalg.matrix_norm")
def _(d, name):
    order = d.pick("fro", "nuc", 1, 2, np.inf, -1, -2, -np.inf)
    return call(d.matrices(), keepdims=d.flag(), ord=order)


@case("linalg.vector_norm")
def _(d, name):
    x = d.array(INEXACT, least_rank=1, least=1)
    axis = d.pick(None, d.axis(x.ndim), tuple(axis % x.ndim for axis in d.axes(x.ndim, 1)))
    return call(x, axis=axis, keepdims=d.flag(), ord=d.pick(0, 1, 2, 3.5, -1, np.inf, -np.inf))


@case("fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft")
def _(d, name):
    x = d.array(FLOAT if name in ("fft.rfft", "fft.ihfft") else COMPLEX, least_rank=1, least=2)
    norm = d.pick("backward", "ortho", "forward")
    return call(x, n=d.pick(None, d.int(1, 9)), axis=d.axis(x.ndim), norm=norm)


@case("fft.fftn fft.ifftn fft.rfftn fft.irfftn")
def _(d, name):
    x = d.array(FLOAT if name == "fft.rfftn" else COMPLEX, least_rank=1, least=2)
    axes = d.pick(None, d.axes(x.ndim, 1))
    lengths = axes and d.pick(None, [d.pick(-1, 1, 4, 5) for _ in axes])
    return call(x, s=lengths, axes=axes, norm=d.pick("backward", "ortho", "forward"))


@case("fft.fftfreq fft.rfftfreq")
def _(d, name):
    return call(d.int(1, 9), d=d.pick(1.0, 0.3), dtype=d.pick(None, d.dtype(FLOAT)))


@case("fft.fftshift fft.ifftshift")
def _(d, name):
    x = d.array(INEXACT, least_rank=1)
    return call(x, axes=d.pick(None, d.axis(x.ndim), d.axes(x.ndim, 1)))


def converted(given, namespace):
    """With the namespace's arrays and dtypes in place of NumPy's."""
    if isinstance(given, (np.ndarray, np.generic)):
        return namespace.asarray(given, copy=True)
    if isinstance(given, np.dtype):
        return getattr(namespace, given.name)
    if isinstance(given, dict):
        return {key: converted(item, namespace) for key, item in given.items()}
    if isinstance(given, (list, tuple)):
        return type(given)(converted(item, namespace) for item in given)
    return given


def fetched(result):
    """With NumPy's arrays and dtypes. An array must be what it said that it would be."""
    if hasattr(result, "__array_namespace__"):
        shape, dtype, array = result.shape, result.dtype, np.asarray(result)
        assert (shape, fetched(dtype)) == (array.shape, array.dtype)
        return array
    if hasattr(result, "bits"):
        names = "bits", "eps", "max", "min", "smallest_normal", "dtype"
        return [fetched(getattr(result, name, None)) for name in names]
    if isinstance(result, (list, tuple)):
        return [getattr(result, "_fields", None), *map(fetched, result)]
    return getattr(result, "_np_dtype", result)


def assert_same(ours, theirs, units=16, of_largest=False):
    """Floats agree within so many units in the last place: of each element, or of the largest."""
    if isinstance(theirs, list):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, units, of_largest)
    elif not isinstance(theirs, np.ndarray):
        assert ours == theirs
    elif theirs.dtype.kind not in "fc":
        np.testing.assert_array_equal(ours, theirs, strict=True)
    else:
        error = units * float(np.finfo(theirs.dtype).eps)
        largest = abs(theirs[np.isfinite(theirs)]).max(initial=1) if of_largest else 0
        np.testing.assert_allclose(ours, theirs, error, error * largest, strict=True)
