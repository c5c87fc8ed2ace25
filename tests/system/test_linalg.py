"""Linear algebra on random batches of real and complex matrices, against NumPy."""

import numpy as np
import pytest
from oracle import gpuops, pairs

EACH_DTYPE = pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
BATCHES = [(), (3,), (), (2, 1), (0,)]
SHAPES = [(1, 1), (2, 2), (5, 5), (4, 7), (9, 3), (40, 2), (1, 6), (0, 0), (0, 3), (3, 0), (70, 70)]


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def random(rng, shape, dtype):
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if dtype[0] == "c" else x).astype(dtype)


def cases(dtype, square=False):
    """A generator, and matrices whose condition number is small."""
    for seed, (m, n) in enumerate(SHAPES * 2):
        if m == n or not square:
            rng = np.random.default_rng(seed)
            a = random(rng, (*BATCHES[seed % len(BATCHES)], m, n), dtype)
            yield rng, a + np.eye(m, n, dtype=dtype)[::-1] * 5 * max(m, n) ** 0.5


def call(gpu, text, *like, **arrays):
    """The results, each as complex where the one of `like` is, whose dtype and shape it has."""
    text = f"{text[:-1]}, complex={np.iscomplexobj(arrays['a'])})"
    results = gpu.eval(text, {name: pairs(array) for name, array in arrays.items()})
    results = [np.asarray(it) for it in (results if isinstance(results, tuple) else [results])]
    for i, wanted in enumerate(like):
        assert (results[i].dtype, results[i].shape) == (pairs(wanted).dtype, pairs(wanted).shape)
        if np.iscomplexobj(wanted):
            results[i] = results[i][..., 0] + 1j * results[i][..., 1]
    return results


def assert_close(got, wanted):
    scale = np.abs(wanted).max(initial=np.finfo(got.dtype).tiny)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=200 * np.finfo(got.dtype).eps * scale)


def check(gpu, text, *wanted, **arrays):
    for got, one in zip(call(gpu, text, *wanted, **arrays), wanted, strict=True):
        assert_close(got, one)


def adjoint(a):
    return a.mT.conj()


def assert_orthonormal(q):
    product = adjoint(q) @ q
    assert_close(product, np.broadcast_to(np.eye(q.shape[-1]), product.shape))


@EACH_DTYPE
def test_solve_and_inv(gpu, dtype):
    for rng, a in cases(dtype, square=True):
        n = a.shape[-1]
        check(gpu, "inv(a)", np.linalg.inv(a), a=a)
        for shape in (n,), (n, 3), (2, 1, 1, n, 2), (n, 0):
            b = random(rng, shape, dtype)
            check(gpu, "solve(a, b)", np.linalg.solve(a, b), a=a, b=b)


@EACH_DTYPE
def test_determinants(gpu, dtype):
    for _, a in cases(dtype, square=True):
        check(gpu, "slogdet(a)", *np.linalg.slogdet(a), a=a)
        a = a / max(25 * a.shape[-1], 1) ** 0.5
        check(gpu, "det(a)", np.linalg.det(a), a=a)
    a = np.array([[1, 2], [2, 4]], dtype)
    assert [it.tolist() for it in call(gpu, "slogdet(a)", *np.linalg.slogdet(a), a=a)] == [
        0,
        -np.inf,
    ]
    assert not call(gpu, "det(a)", a=a)[0].any()


@EACH_DTYPE
def test_cholesky_and_eigh_read_one_triangle(gpu, dtype):
    for _, root in cases(dtype, square=True):
        whole = root @ adjoint(root)
        lower = np.where(np.tri(whole.shape[-1], dtype=bool), whole, np.nan)
        check(gpu, "cholesky(a)", np.linalg.cholesky(whole), a=lower)
        check(
            gpu, "cholesky(a, upper=True)", np.linalg.cholesky(whole, upper=True), a=adjoint(lower)
        )
        wanted = np.linalg.eigh(whole)
        check(gpu, "eigvalsh(a)", wanted[0], a=lower)
        w, v = call(gpu, "eigh(a, 'U')", *wanted, a=adjoint(lower))
        assert_close(w, wanted[0])
        assert_orthonormal(v)
        assert_close(v * w[..., None, :] @ adjoint(v), whole)


@EACH_DTYPE
def test_qr(gpu, dtype):
    for _, a in cases(dtype):
        for mode in "reduced", "complete":
            q, r = call(gpu, f"qr(a, '{mode}')", *np.linalg.qr(a, mode), a=a)
            assert_orthonormal(q)
            assert not np.tril(r, -1).any()
            assert_close(q @ r, a)


@EACH_DTYPE
def test_svd(gpu, dtype):
    for _, a in cases(dtype):
        check(gpu, "svdvals(a)", np.linalg.svdvals(a), a=a)
        for full in True, False:
            wanted = np.linalg.svd(a, full)
            u, s, vh = call(gpu, f"svd(a, {full})", *wanted, a=a)
            assert_close(s, wanted[1])
            assert_orthonormal(u)
            assert_orthonormal(adjoint(vh))
            count = s.shape[-1]
            assert_close(u[..., :count] * s[..., None, :] @ vh[..., :count, :], a)


@EACH_DTYPE
def test_least_squares(gpu, dtype):
    for rng, a in cases(dtype):
        inverse = np.linalg.pinv(a)
        check(gpu, "pinv(a)", inverse, a=a)
        b = random(rng, (a.shape[-2], 2), dtype)
        residuals = np.sum(abs(b - a @ inverse @ b) ** 2, -2)
        ranks = np.full(a.shape[:-2], min(a.shape[-2:]), "i4")
        wanted = inverse @ b, residuals, ranks, np.linalg.svdvals(a)
        x, squares, rank, s = call(gpu, "lstsq(a, b)", *wanted, a=a, b=b)
        assert_close(x, wanted[0])
        assert_close(squares + 1, residuals + 1)
        assert_close(s, wanted[3])
        np.testing.assert_array_equal(rank, ranks)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_dependent_columns_give_the_least_solution(gpu, dtype):
    a, b = np.arange(12, dtype=dtype).reshape(4, 3), np.array([1, 0, 2, 5], dtype)
    x, _, rank, _ = gpu.eval("lstsq(a, b)", a=a, b=b)
    assert rank == 2
    assert_close(x, np.linalg.lstsq(a, b)[0])
    assert_close(gpu.eval("pinv(a)", a=a), np.linalg.pinv(np.float64(a)))
    assert_close(gpu.eval("pinv(a, 0.5)", a=a), np.linalg.pinv(a, 0.5))


def test_large_matrices_and_large_batches(gpu):
    rng = np.random.default_rng(0)
    for shape in (2, 400, 400), (3000, 3, 3):
        a = random(rng, shape, "f8") + np.eye(shape[1]) * 100
        check(gpu, "inv(a)", np.linalg.inv(a), a=a)
    a = random(rng, (2, 500, 200), "c16")
    u, s, vh = call(gpu, "svd(a, False)", *np.linalg.svd(a, False), a=a)
    assert_close(u * s[:, None] @ vh, a)


def test_dtypes(gpu):
    got = gpu.eval("inv(a), inv(f16(a)), solve(f32(a), a), det(a > 0)", a=np.eye(2, dtype="i1"))
    assert [it.dtype for it in got] == ["f8", "f4", "f8", "f8"]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_spoils_only_its_own_results(gpu, bad):
    a = np.stack([np.eye(3) * 2] * 2)
    a[1, 2, 0] = bad
    text = "inv(a), det(a), slogdet(a), cholesky(a), qr(a), eigh(a), svd(a), pinv(a)"
    for result in gpu.eval(text, a=a):
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1].flat[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("inv(ones((2, 2)))", "a matrix is singular"),
        ("solve(stack((eye(3), eye(3), x[:, :3] * 0)), x)", "matrix 2 of the batch is singular"),
        ("cholesky(-eye(2))", "a matrix is not positive definite"),
        ("inv(x)", "needs square matrices, not shape .3, 4."),
        ("svd(x[0])", "needs matrices"),
        ("solve(eye(4), x)", "differ in their rows"),
        ("solve(ones((2, 3, 3)), ones((3, 3, 1)))", "do not broadcast"),
        ("inv(x, complex=True)", "last axis of 2"),
        ("qr(x, 'r')", "mode must be one of"),
        ("svd(ones((10**5, 2)))", "at most 536870912 elements"),
        ("svd(ones((23000, 23000)))[1]", "the limit is 30 s"),
    ],
)
def test_a_mistake_ends_that_job_alone(gpu, text, message):
    with pytest.raises(gpuops.Error, match=message):
        gpu.eval(text, x=np.ones((3, 4)))
    assert gpu.eval("inv([[4]])") == 0.25
