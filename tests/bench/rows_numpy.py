"""NumPy code on gpuops.numpy, beside CuPy running the same source.

Each figure is one call, with its inputs on the device, until its results are computed there. The
last row's input and result are on the host.
"""

import math

import gpuops.numpy
import numpy as np
from harness import Daemon
from timing import is_wanted, median_seconds, row, warm_up


def normal_cdf(xp, d):
    """Abramowitz and Stegun's 26.2.17, as the standard has no erf."""
    k = 1 / (1 + 0.2316419 * xp.abs(d))
    series = k * (
        0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429)))
    )
    tail = xp.exp(-0.5 * d * d) * series / math.sqrt(2 * math.pi)
    return xp.where(d > 0, 1 - tail, tail)


def black_scholes(xp, price, strike, years, rate=0.02, volatility=0.3):
    spread = volatility * xp.sqrt(years)
    d = (xp.log(price / strike) + (rate + volatility**2 / 2) * years) / spread
    discounted = strike * xp.exp(-rate * years)
    call = price * normal_cdf(xp, d) - discounted * normal_cdf(xp, d - spread)
    return call, call - price + discounted


def jacobi(xp, grid):
    u = grid.copy()
    for _ in range(10):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return (u,)


def k_means(xp, points, centres):
    nearest = xp.argmin(xp.sum((points[:, None, :] - centres) ** 2, axis=2), axis=1)
    members = (nearest == xp.arange(len(centres))[:, None]).astype(points.dtype)
    return (members @ points / xp.sum(members, axis=1, keepdims=True),)


def ten_operations(xp, x):
    return xp.tanh(xp.sqrt(xp.abs(xp.sin(x * 2 + 1) - x) + 3) / 4) * x


def cases(shrink):
    """A word for --only, a name, the function, what makes its inputs, and the target."""
    rng = np.random.default_rng(0)

    def floats(*shape):
        return rng.random(shape, np.float32) + 0.5

    def system(n):
        return floats(n, n) + n * np.eye(n, dtype=np.float32), floats(n, 16)

    def clusters(count):
        centres = floats(32, 16)
        return centres[rng.integers(32, size=count)] + (floats(count, 16) - 1) / 9, centres

    options, side, points = (1 << 26) // shrink**2, 8192 // shrink, (1 << 21) // shrink**2
    samples, unknowns, rows = (1 << 26) // shrink**2, 8192 // shrink, 2048 // shrink
    return [
        ("black-scholes", f"Black-Scholes, {options:,} options", black_scholes,
         lambda: floats(3, options), 0.5),
        ("jacobi", f"10 Jacobi sweeps of {side} x {side}", jacobi,
         lambda: [floats(side, side)], 0.5),
        ("k-means", f"a k-means step, {points:,} x 16, 32 centres", k_means,
         lambda: clusters(points), 0.5),
        ("fft", f"FFT of {samples:,} complex64", lambda xp, z: (xp.fft.fft(z),),
         lambda: [floats(2 * samples).view(np.complex64) - (1 + 1j)], 1.1),
        ("solve", f"solve, {unknowns} unknowns", lambda xp, a, b: (xp.linalg.solve(a, b),),
         lambda: system(unknowns), 1.1),
        ("svd", f"SVD of {rows} x {rows}", lambda xp, a: tuple(xp.linalg.svd(a)),
         lambda: [floats(rows, rows)], 1.1),
    ]  # fmt: skip


def compared(options, daemon, peer, fetch, wait, shrink=1):
    """`fetch` and `wait` bring the peer's array to the host, and wait for its work."""
    xp, seconds = gpuops.numpy, 0.2 if options.quick else 1
    for word, name, function, inputs, target in cases(shrink):
        if not is_wanted(options, word):
            continue
        host = inputs()
        ours, theirs = [*map(xp.asarray, host)], [*map(peer.asarray, host)]
        checked = slice(1, 2) if word == "svd" else slice(None)  # singular vectors' signs are open
        results = function(xp, *ours)[checked], function(peer, *theirs)[checked]
        for result, reference in zip(*results, strict=True):
            reference = fetch(reference)
            assert abs(np.asarray(result) - reference).max() <= 1e-3 * abs(reference).max(), name
        del results, result
        calls = [
            lambda f=function, inputs=ours: xp.evaluate(*f(xp, *inputs)),
            lambda f=function, inputs=theirs: (f(peer, *inputs), wait()),
        ]
        warm_up(daemon, calls[0])
        times = [median_seconds(call, seconds) * 1e3 for call in calls]
        yield row(name, "ms", times[0], "CuPy", times[1], ("<=", target))
    if is_wanted(options, "small"):
        x = np.linspace(0, 1, 1000, dtype=np.float32)
        calls = [
            lambda: np.asarray(ten_operations(xp, xp.asarray(x))),
            lambda: fetch(ten_operations(peer, peer.asarray(x))),
        ]
        np.testing.assert_allclose(calls[0](), calls[1](), 1e-5)
        times = [median_seconds(call, seconds, warm_ups=100) * 1e6 for call in calls]
        name = "ten elementwise operations on 1,000 f32, host to host"
        yield row(name, "µs", times[0], "CuPy", times[1], ("<=", 1))


def rows(options):
    import cupy

    with Daemon() as daemon, daemon.connect() as gpu:
        gpuops.numpy.use(gpu)
        yield from compared(
            options, daemon, cupy, cupy.asnumpy, cupy.cuda.get_current_stream().synchronize
        )
