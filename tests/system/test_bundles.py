"""Bundles and functions, through the clients and from files."""

import json
import re
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import gpuops
import ml_dtypes
import numpy as np
import pytest
from descriptor_store import hand_over
from gpuops import Status, bundles
from harness import ROOT, Daemon
from numpy.testing import assert_allclose, assert_array_equal
from test_between_users import connect_as
from wire import Wire

ARRAYS = {
    "odd": np.arange(3, dtype=np.uint8),
    "fc.weight": np.arange(12, dtype=np.float32).reshape(4, 3).T,
    'q"\\\n[é]': np.array([True, False]),
    "empty": np.zeros((0, 2), np.int16),
    "scalar": np.array(2.5),
    "half": np.arange(5).astype(ml_dtypes.bfloat16),
}
X = np.array([1, -2, 3, 0.5], np.float32)


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as own:
        yield own


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def refused(match, status=Status.INVALID):
    return pytest.raises(gpuops.Error, match=match, check=lambda error: error.status == status)


def assert_holds(gpu, name, arrays):
    got = gpu.get(name)
    assert got.keys() == arrays.keys()
    for key, array in arrays.items():
        assert_array_equal(got[key], array, strict=True)
        member = gpu.eval(f"w[{bundles.quote(key)}]", w=gpu.named(name))
        assert_array_equal(member, array, strict=True)


def put_bytes(daemon, name, data):
    """As a file, which the daemon checks and aligns itself."""
    value = {"name": name, "dtype": "U8", "shape": [len(data)], "data": data}
    with Wire(daemon.socket) as wire:
        return wire.ask(store={"values": [value], "kinds": ["NAME_BUNDLE"]})


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_files(folder):
    bundles.save(folder / "w.safetensors", ARRAYS)
    np.savez(folder / "w.npz", **ARRAYS)
    np.savez_compressed(folder / "z.npz", **ARRAYS)
    shards = {key: f"part{i % 2}.safetensors" for i, key in enumerate(ARRAYS)}
    for shard in set(shards.values()):
        bundles.save(folder / shard, {k: v for k, v in ARRAYS.items() if shards[k] == shard})
    (folder / "w.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return [
        folder / name for name in ("w.safetensors", "w.npz", "z.npz", "w.safetensors.index.json")
    ]


def test_each_kind_of_file_by_each_way(daemon, gpu, tmp_path):
    for path in write_files(tmp_path):
        gpu.load("w", path)
        assert_holds(gpu, "w", ARRAYS)
        daemon.ctl("put", "v", path)
        assert_holds(gpu, "v", ARRAYS)
        assert daemon.ctl("eval", "a + b", f"a=i32:{path}[odd]", "b=1").stdout == "1\n2\n3\n"
    original = (tmp_path / "w.safetensors").read_bytes()
    assert not put_bytes(daemon, "v", original).status
    assert_holds(gpu, "v", ARRAYS)
    daemon.ctl("get", "v", "-o", tmp_path / "back.safetensors")
    assert (tmp_path / "back.safetensors").read_bytes() == original
    assert daemon.ctl("get", "v[scalar]").stdout == "2.5\n"
    assert "fc.weight" in daemon.ctl("get", "v").stdout
    daemon.ctl("get", "v", "-o", "@copy")
    assert_holds(gpu, "copy", ARRAYS)
    assert "it has odd" in daemon.ctl("eval", "a", f"a={tmp_path}/w.npz[x]", check=False).stderr


def test_a_file_that_is_put_as_temporary_is_not_saved(daemon, gpu, tmp_path):
    for path in write_files(tmp_path):
        daemon.ctl("put", "brief", path, "--temporary")
        assert [each["state"] for each in gpu.ls() if each["name"] == "brief"] == ["temporary"]
        gpu.remove("brief")


def test_a_file_that_is_saved_again_stays_private(tmp_path):
    path = tmp_path / "w.safetensors"
    path.touch(0o600)
    bundles.save(path, ARRAYS)
    assert path.stat().st_mode & 0o777 == 0o600 and path.stat().st_size


def test_a_member_may_have_any_key(gpu):
    gpu.put("w", ARRAYS | {"\x01\b": X})
    for key, array in (ARRAYS | {"\x01\b": X}).items():
        assert_array_equal(gpu.named("w")[key].numpy(), array)


def test_large_bundles_and_many_members(daemon, gpu, tmp_path):
    arrays = {f"k{i}": np.full(3, i, np.int32) for i in range(200)}
    text = " + ".join(f'w["{key}"]' for key in arrays)
    bundles.save(tmp_path / "many.safetensors", arrays)
    assert not put_bytes(daemon, "w", (tmp_path / "many.safetensors").read_bytes()).status
    assert gpu.eval(text, w=gpu.named("w")).tolist() == [19900] * 3
    large = {"a": np.arange(3, dtype=np.int8), "b": np.arange(2_200_001), "c": X}
    gpu.put("w", large)
    daemon.ctl("get", "w", "-o", tmp_path / "large.safetensors")
    daemon.ctl("put", "v", tmp_path / "large.safetensors")
    assert_holds(gpu, "v", large)


def test_a_bundle_is_no_array(gpu):
    gpu.put("w", ARRAYS)
    gpu.put("plain", np.zeros(3, np.uint8))
    w = gpu.named("w")
    for attempt, match in [
        (lambda: gpu.append({"w": np.uint8([1])}), "never changes"),
        (lambda: gpu.set("w", [0], np.uint8([1])), "never changes"),
        (lambda: gpu.append({"plain": w}), "is a bundle"),
        (lambda: gpu.eval("w", w=w), "a bundle"),
        (lambda: gpu.eval("sum(w) + 1", w=w), "a bundle"),
        (lambda: gpu.eval("w[0]", w=w), "key is a string"),
        (lambda: gpu.eval('w["fc.wieght"]', w=w), "did you mean 'fc.weight'"),
        (lambda: gpu.eval('w["odd"]', w=X), "no named bundle"),
        (lambda: gpu.eval("call(w)", w=w), "not a named function"),
        (lambda: gpu.function("w"), "not a function"),
        (lambda: np.asarray(w), "is a bundle"),
    ]:
        with refused(match):
            attempt()
    assert_holds(gpu, "w", ARRAYS)


@pytest.mark.gpu
def test_no_kernel_gets_a_bundle(gpu):
    gpu.put("w", ARRAYS)
    kernel = gpu.kernel("__global__ void spoil(unsigned char *x) { x[0] = 1; }", "spoil")
    with refused("is a bundle"):
        kernel(gpu.named("w"), grid=1, block=1)


def test_calls(daemon, gpu):
    w, b = ARRAYS["fc.weight"].T, np.float32([1, -100, 3])
    expected = np.maximum(X @ w + b, 0)
    gpu.define("score", "relu(x @ w + b)", parameters=["x"], arrays={"w": w, "b": b})
    score = gpu.function("score")
    for got in (score(X), score(x=X), score.submit(X).wait()):
        assert_allclose(got, expected)
    twice = gpu.eval("call(f, w) + f.call(x=w * 2)", f=gpu.named("score"), w=X)
    assert_allclose(twice, expected + np.maximum(2 * X @ w + b, 0))
    assert {each["name"]: each["kind"] for each in gpu.ls()}["score"] == "function"
    gpu.put("again", gpu.get("score"))
    assert_allclose(gpu.function("again")(X), expected)

    text = 'y = parameters["in.1"]; y[y > t] * arrays["a.b"], pi'
    gpu.define("score", text, ["in.1", "t"], {"a.b": np.float32(2)}, results=["big", "pi"])
    big, pi = score(**{"t": 0.75, "in.1": X})
    assert (big.tolist(), pi, score.parameters) == ([2, 6], np.pi, ("in.1", "t"))
    assert daemon.ctl("call", "score", "1,2,3", "t=2").stdout.split() == ["6.0", str(np.pi)]
    daemon.ctl("define", "cli", 'x * k + arrays["n\\x22"]', "x", "k=i32:2,3", 'n"=1')
    assert daemon.ctl("call", "cli", "x=10").stdout == "21\n31\n"

    f = gpu.named("score")
    for text, match in [
        ("call(f, x, 1)", "gives 2 results, not 1"),
        ("a, b, c = call(f, x, 1); a", "gives 2 results, not 3"),
        ("call(f, x)[0]", "needs its argument 't'"),
        ("call(f, x, 1, 2)[0]", "takes 2 arguments, not 3"),
        ("call(f, x, 1, t=1)[0]", "given 't' twice"),
        ("call(f, x, tt=1)[0]", "did you mean 't'"),
        ("call(f, x, x[:3])[0]", "in the function, column 29: greater: shapes"),
        ("call(f + 1, x)", "first argument is a variable"),
    ]:
        with refused(match):
            gpu.eval(text, f=f, x=X)


def test_submit_follows_a_new_count_of_results(gpu):
    gpu.define("grown", "x + 1", ["x"])
    grown = gpu.function("grown")
    gpu.define("grown", "x + 1, x + 2", ["x"])
    with refused("gives 2 results, not 1"):
        grown.submit(1).wait()
    assert grown.submit(1).wait() == (2, 3)


@pytest.mark.root
def test_another_user_calls_a_function_only_while_it_is_shared(daemon, gpu):
    gpu.define("mine", "x + a", ["x"], {"a": X})
    assert_array_equal(gpu.function("mine")(1), X + 1)
    with connect_as(daemon, 61234) as other:
        with refused("mine", Status.NOT_FOUND):
            other.function("0/mine")
        gpu.share("mine", "all")
        f = other.function("0/mine")
        assert_array_equal(f(1), X + 1)
        gpu.share("mine", "none")
        with refused("mine", Status.NOT_FOUND):
            f(1)


def entry(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - start], "data_offsets": [start, end]}


def function(text, parameters='["x"]', **more):
    metadata = {"gpuops.format": "1", "gpuops.expression": text, "gpuops.parameters": parameters}
    return file_of({"__metadata__": metadata | {f"gpuops.{k}": v for k, v in more.items()}})


MALFORMED = [
    (b"", "too short"),
    (b"\xff" * 16, "not a safetensors file"),
    (file_of({})[:-1], "cut short"),
    (file_of(b"[]"), "not a JSON object"),
    (file_of(b'{"a":' + b"[" * 100_000), "is not JSON"),
    (file_of(b'{"a":{},"a":{}}'), "duplicate"),
    (file_of({"a": entry(0, 4)}, b"123"), "cut short"),
    (file_of({"a": entry(0, 4)}, b"12345"), "too long"),
    (file_of({"a": entry(0, 4), "b": entry(2, 4)}, b"1234"), "overlaps"),
    (file_of({"a": entry(2, 4)}, b"1234"), "gap"),
    (file_of({"a": entry(-4, 0)}), "data_offsets"),
    (file_of({"a": entry(0, 4, "F32", [2])}, b"1234"), "takes 8 bytes"),
    (file_of({"a": entry(0, 0, "U8", [2**32, 2**32])}), "'a'"),
    (file_of({"a": entry(0, 1, "U8", [1] * 17)}, b"1"), "'a'"),
    (file_of({"a": entry(0, 1, "F8_E4M3")}, b"1"), "F8_E4M3 is not supported"),
    (file_of({"__metadata__": {"a": 1}}), "object of strings"),
    (file_of({"k" * 1025: entry(0, 0)}), "at most 1024 bytes"),
    (file_of({str(i): entry(0, 0) for i in range(16385)}), "at most 16384 arrays"),
    (function("x", format="2"), "format '2'"),
    (function("x + secret"), "'secret' is neither"),
    (function('arrays["x"]'), "no array 'x'"),
    (function("call(x, 1)"), "cannot call another"),
    (function("x +"), "expected a value"),
    (function("x", '["x", "x"]'), "two parameters"),
    (function("x", "[1]"), "list of names"),
    (function("x", json.dumps([f"x{i}" for i in range(64)])), "at most 63"),
    (function("x", results='["a", "b"]'), "gives 1 result, but it names 2"),
    (function("x" + " " * 2**20), "at most 1048576 bytes"),
    (function("x" + "+x" * 140_000), "at most 131072 terms"),
]


def test_malformed_bundles_are_refused_and_change_nothing(daemon, gpu, tmp_path):
    gpu.put("kept", {"x": X})
    path = tmp_path / "bad.safetensors"
    for data, cause in MALFORMED:
        reply = put_bytes(daemon, "kept", data)
        assert reply.status and cause in reply.message, (cause, reply.message)
        path.write_bytes(data)
        assert daemon.ctl("put", "kept", path, check=False).returncode == 1, cause
        with pytest.raises(gpuops.Error):
            gpu.load("kept", path)
    _, plain, compressed, index = write_files(tmp_path)
    plain.write_bytes(plain.read_bytes().replace(np.float32(11).tobytes(), b"oops"))
    compressed.write_bytes(compressed.read_bytes()[:-30])
    index.write_text(json.dumps({"weight_map": {"odd": f"../{tmp_path.name}/part0.safetensors"}}))
    for path in (plain, compressed, index):
        assert daemon.ctl("put", "kept", path, check=False).returncode == 1, path
        with refused("not sound"):
            gpu.load("kept", path)
    assert_holds(gpu, "kept", {"x": X})


def test_replacing_under_load_fails_nothing_and_mixes_nothing(daemon, gpu):
    def define(n):
        arrays = {"pad": np.zeros(n % 7 * 100), "a": np.full(99, n), "b": np.full(99, n)}
        gpu.define("f", f"stack([a + x, b + x, full(99, {n})])", ["x"], arrays)

    def keep_calling():
        with daemon.connect() as own:
            f, seen = own.function("f"), [0]
            while seen[-1] < 30 and not failed.is_set():
                (n,) = np.unique(f(0))
                assert n >= seen[-1]
                seen.append(n)
            return len(set(seen))

    failed = threading.Event()
    define(0)
    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_calling) for _ in range(3)]
        try:
            for n in range(1, 31):
                define(n)
                time.sleep(0.01)
        except BaseException:
            failed.set()
            raise
        assert all(caller.result() > 2 for caller in callers)


def chain(steps):
    return "".join(f"x = cumsum(x)[::-1] % {1000 + i}\n" for i in range(steps)) + "x"


def test_a_large_function_is_planned_once_and_off_the_loop(daemon, gpu):
    gpu.define("deep", chain(1500), ["x"])
    expected = np.arange(4)
    for i in range(1500):
        expected = np.cumsum(expected)[::-1] % (1000 + i)

    def call(_):
        with daemon.connect() as own:
            return own.function("deep")(np.arange(4)).tolist()

    misses, worked = daemon.counter("plan_cache_misses"), daemon.cpu_seconds("worker-function")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(8))) == [expected.tolist()] * 8
    assert daemon.counter("plan_cache_misses") == misses + 1
    assert daemon.cpu_seconds("worker-function") > worked and daemon.cpu_seconds("worker-header")

    gpu.define("deeper", chain(4200), ["x"])
    with refused("more than 8192 steps", Status.LIMIT):
        gpu.function("deeper")(np.arange(4))
    with refused("131072 terms in all", Status.LIMIT):
        gpu.eval("+".join(f"call(f, {i})" for i in range(20)), f=gpu.named("deeper"))


def test_the_config_loads_them_and_a_handover_keeps_them(start_daemon, tmp_path):
    files = write_files(tmp_path)
    bundles.save_function(tmp_path / "f.safetensors", "x + a", ["x"], {"a": X})
    names = {"f": tmp_path / "f.safetensors", "z": files[2], "shards": files[3]}
    sections = "".join(f"[array {name}]\nfile = {path}\n" for name, path in names.items())
    daemon = start_daemon(sections=sections)
    with daemon.connect() as gpu:
        assert_array_equal(gpu.function("f")(1), X + 1)
        assert_holds(gpu, "z", ARRAYS)
        gpu.define("g", "x * a", ["x"], {"a": X})
        g = gpu.function("g")
        hand_over(daemon)
        assert_array_equal(g(2), X * 2)
        assert_holds(gpu, "shards", ARRAYS)


def test_the_manuals_example(gpu):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/functions.md").read_text(), re.S)
    exec(example, {"np": np, "gpu": gpu})


def test_python_names_a_damaged_archive(daemon, tmp_path):
    file = tmp_path / "a.npz"
    np.savez(file, x=X)
    whole = file.read_bytes()
    directory = whole.index(b"PK\1\2")
    # Its version, its flag for encryption, its method of compression, and its own offset.
    for place in directory + 6, directory + 8, directory + 10, len(whole) - 4:
        file.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        with daemon.connect() as gpu, pytest.raises(gpuops.Error, match="not sound as an"):
            gpu.load("damaged", file)


def test_python_names_the_part_of_a_file_that_is_wrong(gpu, tmp_path):
    np.savez(tmp_path / "complex.npz", fine=X, z=X.astype(np.complex64))
    with zipfile.ZipFile(tmp_path / "notes.npz", "w") as archive:
        archive.writestr("README", "hello")
    header = b'{"__metadata__": [1]}'
    (tmp_path / "list.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    (tmp_path / "pointer.safetensors").write_text("a pointer to a file that was never fetched")
    (tmp_path / "model.index.json").write_text('{"weight_map": {"a": "pointer.safetensors"}}')
    for name, words in [
        ("complex.npz", "the array 'z': dtype complex64"),
        ("notes.npz", "'README' is not a .npy file"),
        ("list.safetensors", "__metadata__ is not an object"),
        ("model.index.json", "the shard pointer.safetensors: it does not start"),
    ]:
        with refused(words):
            gpu.load("wrong", tmp_path / name)


def test_an_index_may_start_with_a_byte_order_mark(daemon, gpu, tmp_path):
    bundles.save(tmp_path / "a.safetensors", {"a": X})
    index = tmp_path / "model.index.json"
    index.write_text('{"weight_map": {"a": "a.safetensors"}}', "utf-8-sig")
    daemon.ctl("put", "marked", index)
    assert np.array_equal(gpu.get("marked")["a"], X)


def test_errors_give_no_position_in_text_that_the_caller_did_not_write(daemon, gpu):
    gpu.define("plus", "x + w", ["x"], {"w": X})
    plus = gpu.function("plus")
    for call in (plus, lambda: plus.submit().wait()):
        with refused("^call: the function needs"):
            call()
    with refused("^in the function, column 3"):
        plus([1, 2])
    with refused("^(?!column)"):
        gpu.named("plus")["v"].numpy()
    assert daemon.ctl("call", "plus", check=False).stderr.startswith("gpuopsctl: call: the")


def test_an_array_is_picked_from_an_npz_that_also_has_text(daemon, tmp_path):
    path = tmp_path / "labelled.npz"
    np.savez(path, before=["a"], x=[1, 2], after=np.array([None]))
    assert daemon.ctl("eval", "sum(x)", f"x={path}[x]").stdout == "3\n"
    assert "not supported" in daemon.ctl("eval", "x", f"x={path}[before]", check=False).stderr
