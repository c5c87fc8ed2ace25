"""Evaluates an expression's text with NumPy, and compares the daemon's answer with that."""

import ast
import math
import warnings

import harness  # noqa: F401 (puts the built package on the path)
import numpy as np

import gpuops  # isort: skip

CODES = {"bool": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8", "u8": "u1", "u16": "u2"}
CODES |= {"u32": "u4", "u64": "u8", "f16": "f2", "f32": "f4", "f64": "f8"}
DTYPES = {name: np.dtype(code) for name, code in CODES.items()}
REFUSALS = (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError)


def real_function(function):
    def apply(x):
        return np.vectorize(function, otypes=[float])(np.float64(x)).astype(np.sqrt(x).dtype)

    return apply


def topk(x, k, axis=-1, largest=True):
    length = x.shape[axis]
    if not 0 <= k <= length:
        raise ValueError("k")
    # Reversing before and after a stable sort leaves ties in ascending order of index.
    descending = length - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    order = descending if largest else np.argsort(x, axis, stable=True)
    indices = np.take(order, np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def softmax(x, axis=-1):
    x = x * 1.0
    weights = np.exp(x - np.max(x, axis, keepdims=True, initial=-np.inf))
    return weights / np.sum(weights, axis, keepdims=True)


def assign(x, index, values):
    x = np.array(x)
    x[index] = values
    return x


def threefry(key, counter):
    """Threefry-2x32-20, from its paper. A number's low half is its first word."""
    if "f" in (np.asarray(key).dtype.kind, np.asarray(counter).dtype.kind):
        raise TypeError("needs integers")
    key, counter = np.broadcast_arrays(np.uint64(key), np.uint64(counter))
    keys = [key.astype("u4"), (key >> 32).astype("u4")]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    x, y = counter.astype("u4") + keys[0], (counter >> 32).astype("u4") + keys[1]
    for turn in range(20):
        bits = [13, 15, 26, 6, 17, 29, 16, 24][turn % 8]
        x = x + y
        y = (y << bits | y >> 32 - bits) ^ x
        if turn % 4 == 3:
            group = turn // 4 + 1
            x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return np.uint64(x) | np.uint64(y) << 32


NAMES = {name: getattr(np, name) for name in np.__all__} | {
    **{name: dtype.type for name, dtype in DTYPES.items()},
    "np": np,
    "astype": lambda x, dtype: np.asarray(x).astype(dtype),
    "argsort": lambda x, axis=-1: np.argsort(x, axis, stable=True),
    "erf": real_function(math.erf),
    "erfc": real_function(math.erfc),
    "assign": assign,
    "threefry": threefry,
    "sigmoid": real_function(lambda x: 1 / (1 + np.exp(-x))),
    "relu": lambda x: np.maximum(x, False),
    "norm": np.linalg.norm,
    "softmax": softmax,
    "topk": topk,
    "mul2": lambda x: x * 2,
    "increment": lambda x: x + 1,
    "vector_add": np.add,
    "matrix_add": np.add,
}


def evaluate(text, variables):
    """What NumPy gives: a value, a tuple of them, or the exception that it raised."""
    *statements, last = ast.parse(text).body
    scope = dict(variables)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exec(compile(ast.Module(statements, []), "text", "exec"), NAMES, scope)
            return eval(compile(ast.Expression(last.value), "text", "eval"), NAMES, scope)
        except REFUSALS as refusal:
            return refusal


def flattened(results):
    if isinstance(results, tuple):
        return [array for item in results for array in flattened(item)]
    return [np.asarray(results)]


def values(rng, shape, dtype, tame=False):
    """Small numbers with ties and, unless tame, the dtype's extremes, NaN and infinities."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        plain = np.round(rng.normal(0, 3, shape) * 2) / 2
        plain = np.where(rng.random(shape) < 0.5, plain, rng.normal(0, 3, shape))
        extremes = [np.nan, np.inf, -np.inf, -0.0, info.max, info.min, info.smallest_subnormal]
    else:
        info = np.iinfo(dtype)
        plain = rng.integers(max(info.min, -5), 9, shape)
        extremes = [info.min, info.max, info.max // 2 + 1, 63, 64]
    rare = rng.choice(np.array(extremes, dtype), shape)
    return np.where(rng.random(shape) < (0 if tame else 0.15), rare, np.asarray(plain, dtype))


def pairs(x):
    """A complex array as the language holds it, and any other as it is."""
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x


def ulp_errors(got, exact):
    """In units of the last place of `got`'s dtype; infinite where a NaN or an infinity differs."""
    with np.errstate(all="ignore"):
        exact = np.asarray(exact).astype(got.dtype)
        unit = np.spacing(np.minimum(np.abs(exact), np.nextafter(np.finfo(got.dtype).max, 0)))
        errors = np.abs(got.astype(float) - exact.astype(float)) / unit.astype(float)
    same = (got == exact) | (np.isnan(got) & np.isnan(exact))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def show(value):
    if not isinstance(value, np.ndarray):
        return repr(value)
    if value.size > 200:
        return f"<{value.dtype} {value.shape}, starting {value.ravel()[:8].tolist()}>"
    return f"np.array({value.ravel().tolist()}, '{value.dtype}').reshape({value.shape})"


def report(text, variables, cause):
    return "\n".join([cause, f"text: {text}", *(f"{n} = {show(v)}" for n, v in variables.items())])


def difference(got, wanted, is_close):
    """What is wrong with one result, or None."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"got {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}"
    right = got == wanted
    if got.dtype.kind == "f":
        right |= np.isnan(got) & np.isnan(wanted)
        if is_close:
            with np.errstate(all="ignore"):
                right |= is_close(got, wanted)
    if right.all():
        return None
    at = tuple(map(int, np.argwhere(~right)[0]))
    return f"{(~right).sum()} of {got.size} differ; at {at} got {got[at]!r}, not {wanted[at]!r}"


def check(gpu, text, variables, is_close=None, resident=(), note=""):
    """Gives the results, which equal NumPy's, or None where both refuse.

    Floats may differ where is_close(got, wanted). The `resident` variables go to the device first.
    """
    wanted = evaluate(text, variables)
    placed = {name: gpu.device(variables[name]) for name in resident}
    try:
        got = flattened(gpu.eval(text, variables | placed))
    except gpuops.Error as error:
        refused = isinstance(wanted, Exception) and error.status == gpuops.Status.INVALID
        assert refused, report(text, variables, f"{note} the daemon says: {error}")
        return None
    assert not isinstance(wanted, Exception), report(text, variables, f"{note} NumPy: {wanted!r}")
    for number, (ours, theirs) in enumerate(zip(got, flattened(wanted), strict=True)):
        wrong = difference(ours, theirs, is_close)
        assert not wrong, report(text, variables, f"{note} result {number}: {wrong}")
    return got


def within_ulps(bound):
    return lambda got, wanted: ulp_errors(got, wanted) <= bound
