"""Random numbers: the stream that the manual defines, its distributions, and its plans."""

import numpy as np
import pytest
from oracle import gpuops, threefry

SEED, OFFSET, COUNT = 2**63 + 12345, 2**32 - 500, 1001
COUNTERS = np.arange(COUNT, dtype="u8") + OFFSET
FIRST, SECOND = threefry(SEED, COUNTERS), threefry(SEED, COUNTERS ^ 2**63)


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def draw(gpu, text):
    return gpu.eval(text, s=SEED, at=OFFSET, n=COUNT)


def test_threefry_gives_its_authors_known_answers(gpu):
    keys = np.array([0, 2**64 - 1, 0x03707344_13198A2E], "u8")
    counters = np.array([0, 2**64 - 1, 0x85A308D3_243F6A88], "u8")
    wanted = [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C]
    assert gpu.eval("threefry(k, c)", k=keys, c=counters).tolist() == wanted


@pytest.mark.parametrize(("dtype", "digits"), [("f16", 11), ("f32", 24), ("f64", 53)])
def test_the_stream_of_floats(gpu, dtype, digits):
    got = draw(gpu, f"uniform(s, (7, 143), {dtype}, offset=at)")
    assert got.shape == (7, 143)
    assert got.ravel().tolist() == ((FIRST >> 64 - digits) / 2**digits).tolist()
    got = draw(gpu, f"normal(s, n, {dtype}, offset=at)")
    wanted = np.sqrt(-2 * np.log((FIRST | 1) / 2**64)) * np.cos(SECOND * (np.pi / 2**63))
    assert 8 * got.itemsize == int(dtype[1:])
    np.testing.assert_allclose(got, wanted, rtol=0, atol=50 * 2.0**-digits)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 2, "bool"),
        (-128, 128, "i8"),
        (5, 6, "u16"),
        (-3, 1000, "i64"),
        (0, 3 * 2**62 + 12345, "u64"),
        (-(2**63), 2**63 - 1, "i64"),
        (-(2**63), 2**63, "i64"),
    ],
)
def test_the_stream_of_integers(gpu, low, high, dtype):
    fractions = [a << 64 | b for a, b in zip(FIRST.tolist(), SECOND.tolist(), strict=True)]
    got = draw(gpu, f"integers(s, {low}, {high}, n, {dtype}, offset=at)")
    assert got.tolist() == [low + (fraction * (high - low) >> 128) for fraction in fractions]


def test_the_stream_of_permutations(gpu):
    order, rows = draw(gpu, "permutation(s, n, offset=at), permutation(s, eye(4), 1, offset=at)")
    np.testing.assert_array_equal(order, np.argsort(FIRST), strict=True)
    np.testing.assert_array_equal(rows, np.eye(4)[:, np.argsort(FIRST[:4])])
    assert gpu.eval("permutation(1, 0)").shape == (0,)


def test_distributions(gpu):
    """Each bound is about five standard errors, and the seeds are fixed."""
    text = "z = normal(1, n); mean(z), var(z) - 1, mean(z ** 4) - 3, mean(z * normal(2, n))"
    assert np.all(np.abs(gpu.eval(text, n=250_000)) < [0.01, 0.015, 0.1, 0.01])
    text = "histogram(uniform(3, n, f32), 10, (0, 1))[0], bincount(integers(3, 0, 10, n))"
    assert np.abs(np.array(gpu.eval(text, n=250_000)) - 25_000).max() < 750


def test_a_new_seed_or_offset_makes_no_plan(daemon, gpu):
    text = "uniform(s, 5, offset=at), normal(s + 1, 5), integers(s, 0, 99, 5), permutation(s, 9)"
    seen = {gpu.eval(text, s=0, at=0)[0][0]}
    before = daemon.counter("plan_cache_misses")
    seen |= {gpu.eval(text, s=seed, at=at)[0][0] for seed in (1, 2**40) for at in (0, 5)}
    assert len(seen) == 5
    assert daemon.counter("plan_cache_misses") == before


def test_a_seed_may_be_an_array(gpu):
    assert gpu.eval("uniform(s)", s=np.array(7, "i2")) == gpu.eval("uniform(7, 3)")[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("uniform(0.5, 3)", "seed must be an integer, not a float"),
        ("uniform(-1, 3)", "-1 is out of range for u64"),
        ("normal(1, 3, i32)", "dtype must be a float"),
        ("integers(1, 3, 3)", "low must be below high"),
        ("integers(1, 0, 257, 3, u8)", "high is out of range for u8"),
        ("threefry(1.0, 2)", "needs integers"),
        ("np.random.rand(3)", "uniform, normal, integers and permutation take a seed"),
    ],
)
def test_mistakes(gpu, text, message):
    with pytest.raises(gpuops.Error, match=message):
        gpu.eval(text)
