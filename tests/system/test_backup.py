"""gpuopsctl backup and restore."""

import json
import threading

import numpy as np
import pytest
from harness import wait_until
from numpy.testing import assert_array_equal
from test_saving import listing, noise, reboot


@pytest.fixture
def file(tmp_path):
    return tmp_path / "names.safetensors"


def tensors(file):
    """Of i32 alone."""
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    del header["__metadata__"]
    return {
        key: np.frombuffer(data[start:][slice(*each["data_offsets"])], np.int32)
        for key, each in header.items()
    }


def test_every_kind_comes_back_with_its_sharing(start_daemon, file):
    daemon = start_daemon()
    gpu = daemon.connect()
    arrays = {f"n{i}": np.arange(i) for i in range(66)} | {"large": noise(5 << 20), "one": 1.5}
    for name, values in arrays.items():
        gpu.put(name, values)
    gpu.put("w", {"a": np.arange(3)})
    gpu.define("f", "x * k", parameters=["x"], arrays={"k": np.array(3)})
    docs = gpu.collection("docs", key="id", columns={"id": "S4", "vector": ("f16", 2)})
    docs.upsert(id=list("abcdefghé"), vector=np.arange(18).reshape(9, 2))
    docs.upsert(id="a", vector=[7, 7])
    docs.delete(["b"])
    gpu.share("docs", "all")
    gpu.share("one", "all")

    def described():
        return {n: (e["kind"], e["sharing"], e["shape"]) for n, e in listing(daemon).items()}

    before = described()
    daemon.ctl("backup", file)
    gpu.remove("docs")
    gpu.put("docs", [1])
    refused = daemon.ctl("restore", file, check=False)
    assert "@docs exists, and cannot be replaced" in refused.stderr
    for name in ("docs", "w", "f", "large", "one"):
        gpu.remove(name)
    gpu.put("n3", [0])
    gpu.share("n3", "all")
    daemon.ctl("restore", file)
    gpu = reboot(daemon)
    assert described() == before
    for name, values in arrays.items():
        assert_array_equal(gpu.get(name), values)
    assert gpu.function("f")(2) == 6 and gpu.get("w")["a"].tolist() == [0, 1, 2]
    assert gpu.collection("docs").get(["a", "é"])["vector"].tolist() == [[7, 7], [16, 17]]


def test_a_name_may_be_the_key_that_safetensors_keeps(start_daemon, file):
    daemon = start_daemon()
    gpu = daemon.connect()
    gpu.put("__metadata__", [1, 2])
    daemon.ctl("backup", file)
    gpu.remove("__metadata__")
    daemon.ctl("restore", file)
    assert list(listing(daemon)) == ["__metadata__"] and gpu.get("__metadata__").tolist() == [1, 2]


def test_a_backup_is_of_one_moment(daemon, file):
    gpu, done = daemon.connect(), threading.Event()
    gpu.put_all({"left": np.zeros(1 << 20, np.int32), "right": np.zeros(1 << 20, np.int32)})

    def write():
        turn = 0
        while not done.is_set():
            turn += 1
            gpu.set({"left": turn, "right": turn}, [0, -1])

    thread = threading.Thread(target=write)
    thread.start()
    try:
        wait_until(lambda: gpu.eval("x[0]", x=gpu.named("left")))
        daemon.ctl("backup", file, "left", "@right")
    finally:
        done.set()
        thread.join()
        gpu.remove("left")
        gpu.remove("right")
    left, right = tensors(file).values()
    assert left[0] == left[-1] == right[0] == right[-1] > 0


def test_a_backup_of_all_names_leaves_shared_arrays_out(start_daemon, file):
    daemon = start_daemon()
    gpu = daemon.connect()
    gpu.put("kept", np.int32([1]))
    gpu.shared(4, name="ring")
    daemon.ctl("backup", file)
    assert list(tensors(file)) == ["kept"]


@pytest.mark.parametrize("others", [[], ["a", "b"]])
def test_a_collection_is_replaced_at_one_moment(start_daemon, file, others):
    """The one that is replaced has fewer columns, or more, and another kind of key."""
    daemon = start_daemon()
    gpu, done, lengths = daemon.connect(), threading.Event(), set()
    count = 300_000
    docs = gpu.collection("docs", "id", {"id": "i64", "v": ("f32", 16)})
    docs.upsert(id=np.arange(count) * 3, v=np.ones((count, 16), np.float32))
    daemon.ctl("backup", file)
    gpu.remove("docs")
    old = gpu.collection("docs", "id", {"id": "S2"} | dict.fromkeys(others, "i32"))
    old.upsert(id=["x", "y", "x"], **dict.fromkeys(others, [1, 2, 3]))
    gpu.share("docs", "all")
    generation = listing(daemon)["docs"]["generation"]

    def watch():
        while not done.is_set():
            lengths.add(len(old))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        daemon.ctl("restore", file)
    finally:
        done.set()
        thread.join()
    assert lengths <= {2, count}
    assert listing(daemon)["docs"]["generation"] > generation
    assert gpu.collection("docs").delete([3, 4]) == 1
    gpu = reboot(daemon)
    docs = gpu.collection("docs")
    assert len(docs) == count - 1 and docs.get([6])["v"].sum() == 16
    assert listing(daemon)["docs"]["sharing"] == "none"
    assert gpu.query("status")["named_arrays"] == 3


def test_a_collection_that_cannot_be_restored_stays_as_it_was(start_daemon, file):
    daemon = start_daemon(idle_slab_seconds=0, tier="interpreter")
    with daemon.leaving_nothing(), daemon.connect() as gpu:
        docs = gpu.collection("docs", "id", {"id": "S4"})
        docs.upsert(id=["one", "two", "six"])
        daemon.ctl("backup", file)
        docs.delete("two")
        file.write_bytes(file.read_bytes().replace(b"six\0", b"one\0"))
        refused = daemon.ctl("restore", file, check=False)
        assert "row 0 has the same key as a later one" in refused.stderr
        assert docs.get(["one", "two", "six"], missing_ok=True)["id"].tolist() == ["one", "six"]
        gpu.remove("docs")
        assert daemon.ctl("restore", file, check=False).returncode and gpu.ls() == []


def test_mistakes_are_named_and_change_nothing(daemon, file):
    def refusal(*args):
        return daemon.ctl(*args, check=False).stderr

    daemon.ctl("put", "kept", "1,2")
    daemon.ctl("backup", file, "kept")
    good = file.read_bytes()
    assert "no array @missing" in refusal("backup", file, "kept", "missing")
    assert "in .safetensors" in refusal("backup", "kept")
    assert file.read_bytes() == good
    daemon.ctl("rm", "kept")
    for bad, words in [
        (good[:-1], "cut short"),
        (good.replace(b'format\\":1', b'format\\":2'), "format 2"),
        (good.replace(b"gpuops.backup", b"gpuops.backuq"), "no backup"),
        (good.replace(b'"kept":', b'"kepu":'), "lacks the array 'kept'"),
    ]:
        file.write_bytes(bad)
        assert words in refusal("restore", file)
    assert "kept" not in listing(daemon)
