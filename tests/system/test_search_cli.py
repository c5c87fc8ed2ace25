"""The forms of search in gpuopsctl."""

import json

import numpy as np
import pytest


@pytest.fixture
def bits(daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(1)
    arrays = {
        "bits": random.integers(256, size=(200, 12), dtype="u1"),
        "boost": random.random(200, "f4"),
        "key": np.arange(200) * 3,
    }
    with daemon.connect() as gpu:
        gpu.put_all(arrays)
        yield arrays
        for name in arrays:
            gpu.remove(name)


def test_search(daemon, bits):
    options = "--metric hamming --prefix 2 --bias @boost --ids @key -k 3 -o s.npy -o i.npy"
    daemon.ctl("search", "bits", "5,200", *options.split())
    unequal = np.unpackbits(bits["bits"][:, :2] ^ np.uint8([5, 200]), axis=1).sum(axis=1)
    scores = unequal.astype("f4") + bits["boost"]
    np.testing.assert_array_equal(np.load("s.npy"), np.sort(scores)[:3])
    np.testing.assert_array_equal(np.load("i.npy"), np.argsort(scores)[:3] * 3)


@pytest.mark.parametrize(
    "options",
    [
        "--metric hamming --prefix 5 --bias @boost --ids @key",
        "--ids @key --where isin(key,client_keys) key=@key client_keys=lists.npy",
    ],
)
def test_bench(daemon, bits, options):
    np.save("lists.npy", np.arange(40).reshape(2, 20))
    timing = "--clients=2", "--duration=0.2", "--warmup=0"
    report = daemon.ctl("--json", "bench", "search", "bits", *options.split(), *timing).stdout
    assert json.loads(report)["requests"] > 0
