"""gpuops.numpy beside array-api-strict: every function of the standard, and its special cases."""

import inspect
import itertools
import operator
import os
import zlib

import gpuops.numpy as xp
import numpy as np
import pytest
from array_api_cases import (
    BINARY,
    BOOL,
    CASES,
    COMPLEX,
    FLOAT,
    SPECIAL,
    UNARY,
    Draw,
    assert_same,
    converted,
    fetched,
    strict,
)

FIRST_SEED, SEEDS = int(os.environ.get("GPUOPS_SEED", 0)), 16
NOT_IN_2024 = {"broadcast_shapes", "isin", "linalg.eig", "linalg.eigvals"}
inf, nan = np.inf, np.nan

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True, scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        xp.use(connection)
        yield connection


def draws(name):
    return (Draw(zlib.crc32(name.encode()), FIRST_SEED + i) for i in range(SEEDS))


def standard_functions():
    for prefix, module in (("", strict), ("linalg.", strict.linalg), ("fft.", strict.fft)):
        for name in module.__all__:
            is_own = name.startswith("_") or "array_api_strict" in name
            if inspect.isfunction(getattr(module, name)) and not is_own:
                yield prefix + name


def test_every_function_has_cases_and_the_standards_keywords():
    assert set(standard_functions()) - NOT_IN_2024 == CASES.keys()
    for name in CASES:
        ours, theirs = (inspect.signature(operator.attrgetter(name)(m)) for m in (xp, strict))
        for key, parameter in theirs.parameters.items():
            if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                assert key in ours.parameters, name


def fixed_part(name, result):
    """What the standard fixes of a result that it leaves partly open."""
    if name.startswith("empty"):
        return np.zeros_like(result)
    if name == "unique_values":
        return np.sort(result)
    if name == "unique_inverse":  # NaNs come in any order
        fields, values, inverse = result
        return [fields, values, np.asarray(values[inverse]), np.sort(inverse, axis=None)]
    if name not in ("linalg.eigh", "linalg.qr", "linalg.svd"):
        return result
    fields, *factors = result
    if name == "linalg.qr":
        q, r = factors
        return [fields, q @ r, q.conj().mT @ q, np.tril(r, -1)]
    if name == "linalg.eigh":
        w, v = factors
        return [fields, w, v * w[..., None, :] @ v.conj().mT, v.conj().mT @ v]
    u, s, vh = factors
    product = u[..., : s.shape[-1]] * s[..., None, :] @ vh[..., : s.shape[-1], :]
    return [fields, s, product, u.conj().mT @ u, vh @ vh.conj().mT]


@pytest.mark.parametrize("name", CASES)
def test_function(name):
    compared = 0
    for draw in draws(name):
        case = CASES[name](draw, name)

        def run(module, case=case):
            function = operator.attrgetter(name)(module)
            return function(*converted(case.args, module), **converted(case.options, module))

        try:
            theirs = run(strict)
        except (ValueError, IndexError) as error:
            with pytest.raises(type(error)):
                run(xp)
            continue
        is_elementwise = name in UNARY or name in BINARY
        units = 16 if is_elementwise and name != "pow" else 64
        try:
            results = [fixed_part(name, fetched(r)) for r in (run(xp), theirs)]
            assert_same(
                *results, units, of_largest=not is_elementwise or name in ("log1p", "expm1")
            )
        except Exception as error:
            error.add_note(repr(case))
            raise
        compared += 1
    assert compared >= SEEDS / 2


def assert_same_with_signs(ours, theirs, signed=True):
    """Each part by itself, and with the sign of a zero or an infinity where `signed`."""
    assert ours.dtype == theirs.dtype
    if theirs.dtype.kind == "c":
        signs = signed if isinstance(signed, tuple) else (signed, signed)
        assert_same_with_signs(ours.real, theirs.real, signs[0])
        assert_same_with_signs(ours.imag, theirs.imag, signs[1])
    elif theirs.dtype.kind == "f":
        ours, theirs = (np.where(signed, each, abs(each)) for each in (ours, theirs))
        assert_same(ours, theirs, 64)
        np.testing.assert_array_equal(*(np.signbit(a) & ~np.isnan(a) for a in (ours, theirs)))
    else:
        assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", FLOAT)
def test_special_cases_of_real_numbers(dtype):
    limits = np.finfo(dtype)
    x = np.array([*SPECIAL, limits.max, limits.min, limits.smallest_normal], dtype)
    for name, among in (UNARY | BINARY).items():
        if dtype in among:
            arguments = (x,) if name in UNARY else (x[:, None], x)
            ours, theirs = (
                fetched(getattr(m, name)(*converted(arguments, m))) for m in (xp, strict)
            )
            try:
                # The standard leaves open which of two zeros is the larger.
                assert_same_with_signs(
                    ours, theirs, name not in ("maximum", "minimum") or theirs != 0
                )
            except AssertionError as error:
                error.add_note(name)
                raise


def complex_grid(dtype):
    z = np.empty((len(SPECIAL), len(SPECIAL)), dtype)
    z.real, z.imag = np.array(SPECIAL)[:, None], SPECIAL
    return z.ravel()


# For these, NumPy departs from the standard, whose cases are here: an argument and its result.
LISTED = {
    "expm1": [
        ((0, 0), (0, 0)), ((1, inf), (nan, nan)), ((1, nan), (nan, nan)), ((inf, 0), (inf, 0)),
        ((-inf, 1), (-1, 0)), ((inf, 1), (inf, inf)), ((-inf, inf), (-1, 0)),
        ((inf, inf), (inf, nan)), ((-inf, nan), (-1, 0)), ((inf, nan), (inf, nan)),
        ((nan, 0), (nan, 0)), ((nan, 1), (nan, nan)), ((nan, nan), (nan, nan)),
    ],
    "sign": [((0, 0), (0, 0)), ((nan, 1), (nan, nan)), ((inf, nan), (nan, nan))],
}  # fmt: skip


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("name", [name for name, among in UNARY.items() if "c8" in among])
def test_special_cases_of_complex_numbers(name, dtype):
    if name in LISTED:
        z, theirs = np.array([[complex(*z) for z in pair] for pair in LISTED[name]], dtype).T
    else:
        z = complex_grid(dtype)
        if name in ("reciprocal", "square"):  # as `divide` and `multiply`, which list no others
            z = z[np.isfinite(z) & (z != 0)]
        theirs = fetched(getattr(strict, name)(strict.asarray(z)))
    ours = fetched(getattr(xp, name)(xp.asarray(z)))
    # Beside a NaN, and where an infinite angle is taken, the standard leaves signs open.
    signed = ~np.isnan(z) & ~np.isnan(theirs) & ~(np.isinf(z.real) & np.isinf(z.imag))
    assert_same_with_signs(ours, theirs, signed & (name != "reciprocal"))


@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_functions_far_from_one(dtype):
    sizes = np.array([1e-15, 1e-7, 1e-3, 0.999, 1.001, 30, 1e5, 1e12, 1e30])
    sizes = np.concatenate([sizes, -sizes])
    z = (sizes[:, None] + 1j * sizes).astype(dtype)
    names = "abs sqrt log asin acos atan asinh acosh atanh tanh reciprocal sign"
    for name in names.split():
        ours, theirs = (fetched(getattr(m, name)(m.asarray(z))) for m in (xp, strict))
        np.testing.assert_allclose(ours, theirs, 16 * np.finfo(dtype).eps, err_msg=name)


def test_special_cases_of_reductions():
    rows = np.array([*itertools.product([nan, inf, -inf, 0, 2], repeat=2)])
    for name in ("sum", "prod", "mean", "var", "std", "min", "max", "any", "all"):
        for x in (rows, rows[:, :0]) if name not in ("min", "max") else (rows,):
            assert_same(*(fetched(getattr(m, name)(m.asarray(x), axis=1)) for m in (xp, strict)))
    assert np.isnan(fetched(xp.var(xp.asarray([1.0, 2.0]), correction=2)))
    assert np.isnan(fetched(xp.std(xp.asarray([1.0, 2.0]), correction=3)))


OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "pow",
    "floordiv": "floor_divide", "mod": "remainder", "and_": "bitwise_and", "or_": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal",
    "ne": "not_equal", "neg": "negative", "pos": "positive", "abs": "abs", "matmul": "matmul",
    "invert": "bitwise_invert",
}  # fmt: skip


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    in_place = getattr(operator, f"i{name.rstrip('_')}", None)
    for draw in draws(name):
        arguments = CASES[OPERATORS[name]](draw, OPERATORS[name]).args
        theirs = fetched(getattr(strict, OPERATORS[name])(*converted(arguments, strict)))
        ours = converted(arguments, xp)
        assert_same(fetched(getattr(operator, name)(*ours)), theirs, 64, of_largest=True)
        if in_place and isinstance(target := ours[0], xp.Array):
            if target.shape != theirs.shape:
                with pytest.raises(ValueError):
                    in_place(*ours)
            elif target.dtype == theirs.dtype:
                assert in_place(*ours) is target
                assert_same(fetched(target), theirs, 64, of_largest=True)


@pytest.mark.parametrize("kind", ["basic", "arrays", "mask"])
def test_indexing(kind):
    for draw in (*draws(kind), *draws(kind * 2), *draws(kind * 3)):
        x = draw.array(least_rank=int(kind == "arrays"), least=int(kind == "arrays"))
        if kind == "mask":
            index = draw.array(BOOL, x.shape[: draw.int(0, x.ndim)])
        else:
            index = draw.index(x.shape, arrays=kind == "arrays")
        ours, key = converted((x, index), xp)
        assert_same(fetched(ours[key]), fetched(strict.asarray(x)[converted(index, strict)]), 0)
        values = draw.array(x.dtype, draw.broadcastable(x[index].shape))
        values = draw.pick(values, draw.scalar(x.dtype))
        x[index], ours[key] = values, converted(values, xp)
        assert_same(fetched(ours), x, 0)


def test_attributes_and_conversions():
    x = xp.asarray([[1.5, 2, 3]], dtype=xp.float32)
    assert (x.shape, x.ndim, x.size, x.dtype) == ((1, 3), 2, 3, xp.float32)
    assert x.T.shape == x.mT.shape == (3, 1) and x.to_device(x.device) is x
    assert x.__array_namespace__(api_version="2024.12") is xp
    first = x[0, 0]
    assert (bool(first), int(first), float(first), complex(first)) == (True, 1, 1.5, 1.5)
    assert operator.index(xp.asarray(7)) == 7 and complex(xp.asarray(1 + 2j)) == 1 + 2j
    assert np.from_dlpack(x, device="cpu").tolist() == [[1.5, 2, 3]]
    for error, mistake in [
        (TypeError, lambda: operator.index(first)),
        (TypeError, lambda: float(x)),
        (TypeError, lambda: float(xp.asarray(1j))),
        (OverflowError, lambda: int(xp.asarray(inf))),
        (ValueError, lambda: int(xp.asarray(nan))),
        (ValueError, lambda: x.__array_namespace__(api_version="2020.01")),
        (ValueError, lambda: xp.zeros(3, device="cpu")),
        (ValueError, lambda: xp.asarray([1], copy=False)),
    ]:
        with pytest.raises(error):
            mistake()
    assert (xp.e, xp.pi, xp.inf, xp.newaxis) == (strict.e, strict.pi, strict.inf, None)


def test_inspection():
    ours, theirs = xp.__array_namespace_info__(), strict.__array_namespace_info__()
    assert ours.capabilities() == theirs.capabilities() | {"max dimensions": 16}
    assert ours.devices() == [ours.default_device()] == [xp.zeros(1).device]
    assert ours.default_dtypes() == {k: fetched(v) for k, v in theirs.default_dtypes().items()}
    for kind in (None, "integral", "numeric", ("bool", "complex floating"), "real floating"):
        assert ours.dtypes(kind=kind) == {
            k: fetched(v) for k, v in theirs.dtypes(kind=kind).items()
        }
