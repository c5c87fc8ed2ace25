"""Named arrays: changing them, reading them meanwhile, and whose they are."""

import contextlib
import grp
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import gpuops
import numpy as np
import pytest
from harness import Daemon, wait_until
from numpy.testing import assert_array_equal
from wire import Wire, inline, status_name, to_numpy

MIB = 1 << 20
ALICE, BOB, TEAM = 60001, 60002, 60100
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as started:
        yield started


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection
        for array in connection.ls(all=True):
            connection.remove(f"{array['owner']}/{array['name']}")


@contextlib.contextmanager
def refused(status, words):
    with pytest.raises(gpuops.Error) as caught:
        yield
    assert caught.value.status.name == status and words in str(caught.value), caught.value


def connect_as(daemon, uid, gid=None, groups=()):
    """The daemon knows a client by who it was when it connected."""
    own_groups, own_gid = os.getgroups(), os.getegid()
    os.setgroups(groups)
    os.setegid(gid or uid)
    os.seteuid(uid)
    try:
        wire = Wire(daemon.socket, hello=False)
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)
    wire.call(hello={"protocol": 1})
    return wire


def read(wire, name):
    return wire.ask(run={"expression": "x", "args": [{"name": "x", "named": name}]})


def listed(wire, topic="all-arrays"):
    arrays = json.loads(wire.call(query={"topic": topic}).text)
    return [f"{array['owner']}/{array['name']}" for array in arrays]


@pytest.mark.parametrize("shape", [(), (0,), (0, 7), (5, 0), (4, 3), (700, 1001), (3 * MIB + 1,)])
def test_get_gives_what_was_put(daemon, gpu, shape):
    values = np.random.default_rng(1).random(shape, np.float32)
    gpu.put("x", values)
    with daemon.connect() as other:
        assert_array_equal(other.get("x"), values, strict=True)


def test_ls_describes_each_array(gpu):
    gpu.put("b", TABLE)
    gpu.put("a", np.int8(1))
    generation = gpu.ls()[1]["generation"]
    gpu.append({"b": TABLE[0]})
    gpu.share("b", "all")
    first, second = gpu.ls()
    assert (first["name"], first["sharing"]) == ("a", "none")
    expected = {"dtype": "f32", "shape": [5, 3], "bytes": 60, "sharing": "all"}
    assert {key: second[key] for key in expected} == expected
    assert second["generation"] == generation + 1
    assert_array_equal(gpu.get(f"{second['owner']}/b"), gpu.get(f"{os.getuid()}/b"))
    gpu.put("b", TABLE)
    assert gpu.ls()[1]["sharing"] == "all"


@pytest.mark.parametrize("name", ["", "a b", "x" * 65, "/x", "a/b/c", "é", "a\n"])
def test_a_bad_name_is_refused(gpu, name):
    with refused("INVALID", "name"):
        gpu.put(name, TABLE)


def test_a_missing_name_is_refused(gpu):
    gpu.put("x", TABLE)
    gpu.remove("x")
    for call in (
        lambda: gpu.get("x"),
        lambda: gpu.remove("x"),
        lambda: gpu.share("x", "all"),
        lambda: gpu.append({"x": TABLE}),
        lambda: gpu.set("x", [0], TABLE[:1]),
    ):
        with refused("NOT_FOUND", "@x"):
            call()


def test_one_of_many_workers_puts_if_absent(daemon, gpu):
    def work(number):
        with daemon.connect() as worker:
            try:
                worker.put("index", np.full(300_000, number), if_absent=True)
            except gpuops.Error as error:
                return error.status.name
        return "won"

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(work, range(8)))
    assert sorted(outcomes) == ["EXISTS"] * 7 + ["won"]
    assert (gpu.get("index") == outcomes.index("won")).all()


def test_a_result_is_a_put(gpu):
    gpu.put("x", np.arange(MIB))
    x = gpu.named("x")
    gpu.eval("x + 1, max(x)", x=x, out=(x, gpu.named("top")))
    assert_array_equal(gpu.get("x"), np.arange(MIB) + 1)
    assert gpu.get("top") == MIB - 1
    with refused("INVALID", "twice"):
        gpu.eval("x * 0, x", x=x, out=(x, x))
    assert_array_equal(gpu.get("x"), np.arange(MIB) + 1)


def test_a_taken_array_gives_up_its_slab_for_good(daemon, gpu):
    array = gpu.device(np.arange(MIB))
    slabs = daemon.counter("slabs_created")
    gpu.put("x", array, take=True)
    assert daemon.counter("slabs_created") == slabs
    gpu.device(np.zeros(MIB, np.int64))
    assert_array_equal(gpu.get("x"), np.arange(MIB))


def test_append_grows_through_many_slabs_under_a_reader(daemon, gpu):
    rows = np.arange(40 * MIB // 4, dtype=np.int32).reshape(-1, 256)
    gpu.put_all({"rows": rows[:0], "ids": np.zeros(0, np.int64)})
    done = threading.Event()

    def keep_reading():
        with daemon.connect() as reader:
            names = {"rows": reader.named("rows"), "ids": reader.named("ids")}
            while not done.is_set():
                assert reader.eval("all(rows[:, 255] == ids * 256 + 255)", names)

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(keep_reading)
        try:
            for first in range(0, len(rows), 1000):
                block = rows[first : first + 1000]
                assert gpu.append({"rows": block, "ids": first + np.arange(len(block))}) == first
        finally:
            done.set()
        reading.result()
    assert_array_equal(gpu.get("rows"), rows)


def test_concurrent_appends_each_get_rows_of_their_own(daemon, gpu):
    gpu.put_all({"a": np.zeros((0, 2), np.int64), "b": np.zeros(0, np.int64)})

    def work(worker):
        with daemon.connect() as own:
            tags = range(1000 * worker, 1000 * worker + 100)
            order = slice(None, None, 1 if worker % 2 else -1)
            return {own.append(dict([("a", [t, t]), ("b", t)][order])): t for t in tags}

    with ThreadPoolExecutor(6) as pool:
        tags = {row: tag for part in pool.map(work, range(6)) for row, tag in part.items()}
    expected = [tags[row] for row in range(600)]
    assert_array_equal(gpu.get("b"), expected)
    assert_array_equal(gpu.get("a"), np.transpose([expected, expected]))


@pytest.mark.parametrize(
    "values, words",
    [
        ({"table": np.zeros(4), "ids": 1}, "has shape (3,)"),
        ({"table": TABLE, "ids": [1, 2]}, "the same number"),
        ({"table": TABLE[0], "short": 1}, "one at a time"),
        ({"table": TABLE[0], "ids": 128}, "does not fit"),
        ({"table": TABLE[:2], "ids": [1.0, 1.5]}, "does not fit"),
        ({"table": TABLE[0], "ids": np.nan}, "does not fit"),
        ({"scalar": 1}, "has no rows"),
    ],
)
def test_a_refused_append_changes_no_name(gpu, values, words):
    gpu.put_all({"table": TABLE, "ids": np.zeros(4, np.int8), "short": [1], "scalar": 1})
    before = gpu.ls()
    with refused("INVALID", words):
        gpu.append(values)
    assert gpu.ls() == before
    assert gpu.append({"table": [0.1, 2, 3], "ids": -128.0}) == 4
    assert_array_equal(gpu.get("table")[4], np.float32([0.1, 2, 3]))
    assert_array_equal(gpu.get("ids"), np.int8([0, 0, 0, 0, -128]), strict=True)


@pytest.mark.parametrize(
    "rows, values",
    [
        ([2, 0], -TABLE[:2]),
        (np.int8([-1, 1, 3, 1]), -TABLE),
        (np.uint64([1, 3]), [7, 8, 9]),
        (1, [7.5, 8, 9]),
        ([], TABLE[:0]),
    ],
)
def test_set_is_numpy_assignment(gpu, rows, values):
    gpu.put("table", TABLE)
    gpu.set("table", rows, values)
    expected = TABLE.copy()
    expected[rows] = values
    assert_array_equal(gpu.get("table"), expected, strict=True)


def test_set_takes_many_rows_and_its_own_array(gpu):
    order = np.random.default_rng(2).permutation(300_000)
    gpu.put("x", np.arange(len(order)))
    gpu.set("x", gpu.device(order), gpu.named("x"))
    assert_array_equal(gpu.get("x"), np.argsort(order))


@pytest.mark.parametrize(
    "rows, status, words",
    [
        ([0, 4], "INVALID", "row 4 is out of range"),
        ([0, -5], "INVALID", "row -5 is out of range"),
        (np.uint64([0, 2**64 - 1]), "INVALID", "out of range"),
        ([0.0, 1.0], "INVALID", "integers"),
        ([0, 1, 2], "INVALID", "2 rows are given for 3"),
        (np.zeros(2**19 + 1, np.int8), "LIMIT", "524288"),
    ],
)
def test_a_refused_set_changes_no_row(gpu, rows, status, words):
    gpu.put("table", TABLE)
    with refused(status, words):
        gpu.set("table", rows, -TABLE[:2])
    assert_array_equal(gpu.get("table"), TABLE)


def test_a_job_sees_one_snapshot_while_arrays_are_put_and_set(daemon, gpu):
    shape, rounds = (512, 1024), 30
    gpu.put_all({"a": np.zeros(shape, np.int32), "b": np.zeros(3, np.int32)})
    done = threading.Event()

    def keep_reading():
        seen = [0]
        with daemon.connect() as reader:
            while not done.is_set():
                low, high, b = reader.eval(
                    "min(a), max(a), b[0]", a=reader.named("a"), b=reader.named("b")
                )
                assert seen[-1] <= low == high and b == low - low % 2
                seen.append(int(low))
        return len(set(seen))

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(keep_reading) for _ in range(2)]
        try:
            for value in range(2, 2 * rounds, 2):
                gpu.put_all({"a": np.full(shape, value, np.int32), "b": np.int32([value] * 3)})
                gpu.set("a", np.arange(shape[0]), np.full(shape[1], value + 1))
        finally:
            done.set()
        assert all(reader.result() > 2 for reader in readers)


def test_a_slow_reader_neither_holds_up_a_set_nor_sees_it(daemon, gpu):
    gpu.put("x", np.ones(2**20))
    endless = "sum(sin(x[:, None] * x[None, :]))"
    with Wire(daemon.socket) as reader:
        slices = daemon.counter("slices")
        job = reader.send(run={"expression": endless, "args": [{"name": "x", "named": "x"}]})
        wait_until(lambda: daemon.counter("slices") > slices)
        gpu.set("x", [5], [2.0])
        assert_array_equal(gpu.get("x"), 1.0 + (np.arange(2**20) == 5))
        reader.send(cancel={"request": job})
        assert dict(reader.receive() for _ in range(2))[job].status == gpuops.Status.CANCELLED


def test_a_read_in_pieces_notices_a_set_but_not_an_append(daemon, gpu):
    gpu.put("x", TABLE)
    with Wire(daemon.socket) as wire:
        revision = wire.call(describe={"named": "x"}).values[0].revision
        piece = {"source": {"named": "x", "revision": revision}, "size": 4}
        gpu.append({"x": TABLE})
        wire.call(copy=piece)
        gpu.set("x", 0, TABLE[1])
        assert status_name(wire.ask(copy=piece)) == "CHANGED"


def test_an_interrupted_upload_leaves_the_old_array(start_daemon, tmp_path):
    daemon = start_daemon(idle_slab_seconds=0)
    with daemon.connect() as gpu:
        gpu.put("x", TABLE)
    np.save(tmp_path / "cut.npy", np.ones(5 * MIB))
    cut = (tmp_path / "cut.npy").read_bytes()[: 30 * MIB]
    with daemon.leaving_nothing():
        assert daemon.ctl("put", "x", "-", input=cut, text=False, check=False).returncode == 1
        for mode in "PUT", "APPEND":
            with Wire(daemon.socket) as wire:
                array = wire.call(new_array={"dtype": "F32", "shape": [8 * MIB, 3]}).handle
                values = [{"name": "x", "array": array}, {"name": "y", "array": array + 1}]
                assert wire.ask(store={"mode": mode, "values": values}).status != 0
    with daemon.connect() as gpu:
        assert [array["name"] for array in gpu.ls()] == ["x"]
        assert_array_equal(gpu.get("x"), TABLE)


def test_quotas_refuse_cleanly_and_growth_uses_what_is_left(start_daemon):
    daemon = start_daemon(names=2, device_memory="42M")
    row = np.ones(MIB, np.uint8)
    with daemon.connect() as gpu:
        gpu.put("x", np.zeros((0, MIB), np.uint8))
        with refused("LIMIT", "names"):
            gpu.put_all({"y": row[:0], "z": row[:0]})
        gpu.put("z", row[:0])
        for number in range(42):
            assert gpu.append({"x": row}) == number
        with refused("LIMIT", "quota"):
            gpu.append({"x": row})
        with refused("LIMIT", "quota"):
            gpu.put("x", row)
        assert gpu.get("x").sum() == 42 * MIB
        gpu.remove("x")
        assert gpu.query("status")["memory"]["used"] == 0


@pytest.mark.root
def test_others_see_an_array_only_while_it_is_shared_with_them(daemon, gpu):
    with (
        connect_as(daemon, ALICE) as alice,
        connect_as(daemon, BOB) as bob,
        connect_as(daemon, BOB, groups=[7, TEAM]) as member,
        connect_as(daemon, BOB, gid=TEAM) as leader,
        Wire(daemon.socket) as root,
    ):
        name = f"{ALICE}/x"
        missing = read(bob, name).message
        alice.call(store={"values": [inline(TABLE, "x")]})
        for audience, readers in [
            ("none", []),
            ("all", [bob, member, leader, root]),
            (f"group:{TEAM}", [member, leader]),
            (f"group:{grp.getgrgid(0).gr_name}", [root]),
            ("none", []),
        ]:
            alice.call(share={"named": "x", "audience": audience})
            for wire in bob, member, leader, root:
                reply = read(wire, name)
                if wire in readers:
                    assert_array_equal(to_numpy(reply.values[0]), TABLE)
                else:
                    assert (status_name(reply), reply.message) == ("NOT_FOUND", missing)
                    assert wire.ask(describe={"named": name}).message == missing
                assert listed(wire) == [name] * (wire in readers or wire is root)
                assert listed(wire, "arrays") == []
        for audience, status in ("group:no such", "NOT_FOUND"), ("everyone", "INVALID"):
            assert status_name(alice.ask(share={"named": "x", "audience": audience})) == status
        root.call(remove={"named": name})
        assert listed(alice) == []


@pytest.mark.root
def test_others_cannot_change_a_shared_array(daemon, gpu):
    name = f"{ALICE}/x"
    value, x = inline(-TABLE, name), inline(-TABLE, "x")
    with connect_as(daemon, ALICE) as alice, connect_as(daemon, BOB) as bob:
        alice.call(store={"values": [inline(TABLE, "x")]})
        alice.call(share={"named": "x", "audience": "all"})
        for request in [
            {"store": {"mode": "PUT", "values": [value]}},
            {"store": {"mode": "APPEND", "values": [value]}},
            {"store": {"mode": "SET", "values": [value], "rows": inline(np.arange(4))}},
            {"run": {"expression": "x", "args": [x], "results": [{"named": name}]}},
            {"share": {"named": name, "audience": "none"}},
            {"remove": {"named": name}},
        ]:
            assert status_name(bob.ask(**request)) == "DENIED"
        assert bob.ask(copy={"source": x, "target": {"named": name}, "size": 4}).status != 0
        bob.call(store={"values": [x]})
        assert_array_equal(to_numpy(read(bob, name).values[0]), TABLE)


@pytest.mark.root
def test_a_fresh_array_holds_none_of_another_users_bytes(start_daemon):
    daemon = start_daemon(pool_memory="10M")
    with connect_as(daemon, ALICE) as alice, connect_as(daemon, BOB) as bob:
        alice.call(store={"values": [inline(np.full(3 * MIB, 0xAB, np.uint8), "secret")]})
        alice.call(remove={"named": "secret"})
        array = bob.call(new_array={"dtype": "U8", "shape": [3 * MIB]}).handle
        bob.call(store={"values": [{"name": "x", "array": array}]})
        (stored,) = bob.call(copy={"source": {"named": "x"}, "size": 3 * MIB}).values
        assert stored.data.count(0) == 3 * MIB
