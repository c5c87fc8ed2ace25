"""The memory of named arrays: spare room, idle slabs, and what one uid leaves to the others."""

import itertools
import resource
import time

import numpy as np
import pytest
from harness import at_rest, wait_until
from kernel_harness import connect_as, refused

MIB = 1 << 20
ALICE, BOB = 60001, 60002


def idle_bytes(gpu):
    memory = gpu.query("status")["memory"]
    return memory["pool"] - memory["used"]


def test_spare_room_leaves_a_tight_quota_to_real_needs(start_daemon):
    with start_daemon(device_memory="64M").connect() as gpu:
        gpu.put("x", np.zeros((50 * 1024, 256), np.float32))
        row = np.ones(256, np.float32)
        last = gpu.append({"x": row})
        assert gpu.query("status")["memory"]["used"] == 52 * MIB
        assert gpu.search("x", row, 1)[1].item() == last
        gpu.put("y", np.zeros(10 * MIB, np.uint8))


@pytest.mark.parametrize("present", [0, 10 * MIB + 3])
def test_an_append_fits_where_a_put_does(start_daemon, present):
    rows = (np.arange(40 * MIB, dtype=np.uint32) % 251).astype(np.uint8)
    with start_daemon(device_memory="64M").connect() as gpu:
        gpu.put("x", np.ones(present, np.uint8))
        assert gpu.append({"x": rows}) == present
        assert np.array_equal(gpu.get("x")[present:], rows)
        with refused("LIMIT", "quota on device memory"):
            gpu.append({"x": rows})
        assert gpu.named("x").shape == (present + len(rows),)


def test_an_array_fills_its_quota_in_few_slabs(start_daemon):
    daemon = start_daemon(device_memory="256M")
    with daemon.connect() as gpu:
        row = gpu.shared(2 * MIB, "uint8")
        gpu.put("x", np.zeros((0, 2 * MIB), np.uint8))
        assert [gpu.append({"x": row}) for _ in range(128)] == list(range(128))
    assert daemon.counter("slabs_created") < 40


def test_ever_larger_replacements_leave_a_bounded_amount_idle(start_daemon):
    with start_daemon(idle_slab_seconds=1000).connect() as gpu:
        source = gpu.shared(60 * MIB, "uint8")
        for mebibytes in range(30, 60, 2):
            gpu.put("x", source[: mebibytes * MIB])
            assert idle_bytes(gpu) <= (256 + mebibytes) * MIB
        wait_until(lambda: idle_bytes(gpu) <= 256 * MIB)
        assert idle_bytes(gpu) > 128 * MIB


def test_a_large_slab_may_idle_past_the_bound_and_small_ones_go(start_daemon):
    with start_daemon(idle_slab_seconds=1000).connect() as gpu:
        arrays = [gpu.zeros(mebibytes * MIB, "uint8") for mebibytes in (40, 40, 40, 40, 150)]
        while arrays:
            del arrays[0]
        wait_until(lambda: idle_bytes(gpu) == 270 * MIB)


def test_the_daemon_sleeps_beside_a_large_idle_slab_and_trims_once_it_is_taken(start_daemon):
    daemon = start_daemon(idle_slab_seconds=1000)
    with daemon.connect() as gpu:
        arrays = [gpu.zeros(mebibytes * MIB, "uint8") for mebibytes in (100, 100, 100, 300)]
        while arrays:
            arrays.pop()
        assert at_rest(lambda: time.sleep(0.3) or daemon.cpu_seconds("gpuops"))
        assert idle_bytes(gpu) == 600 * MIB
        arrays.append(gpu.zeros(300 * MIB, "uint8"))
        wait_until(lambda: idle_bytes(gpu) == 200 * MIB)


def test_replacing_a_small_array_makes_no_slab(start_daemon):
    daemon = start_daemon(idle_slab_seconds=1000)
    with daemon.connect() as gpu:
        for number in range(20):
            gpu.put("x", np.full(20 - number, number))
            gpu.set("x", 0, -number)
        assert gpu.get("x").tolist() == [-19]
    assert daemon.counter("slabs_created") == 2


@pytest.mark.root
@pytest.mark.parametrize("length, what", [(0, "names"), (1, "slabs")])
def test_one_uid_leaves_names_and_slabs_for_the_others(start_daemon, length, what):
    if length and resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 16384:
        pytest.skip("needs more descriptors")
    daemon = start_daemon(names=5000)
    if length and daemon.query("status")["memory"]["total"] < 9 << 30:
        pytest.skip("needs 9 GiB of device memory")
    alice, bob = connect_as(daemon, ALICE), connect_as(daemon, BOB)
    if length:
        # With two slabs, so that the slabs run out before the names.
        alice.put("grown", np.zeros(2 * MIB, np.uint8))
        alice.append({"grown": 1})
    for first in range(0, 3584, 64):
        alice.put_all({f"x{first + i}": np.zeros(length) for i in range(64)})
    with refused("LIMIT", f"out of {what}"):
        for number in itertools.count(3584):
            alice.put(f"x{number}", np.zeros(length))
    assert number == 3641 - 2 * length
    bob.put("x", [1])
    bob.set("x", 0, 2)
    assert bob.get("x").tolist() == [2]
