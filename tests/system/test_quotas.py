"""Quotas for each uid, and the pool behind them."""

import contextlib
import resource

import gpuops
import numpy as np
import pytest
from harness import wait_until
from wire import Wire, status_name
from workloads import check_served, exit_status, fork, sealed_memory

MIB = 1 << 20
U8 = 6


def test_of_two_that_ask_at_once_exactly_one_succeeds(start_daemon):
    daemon = start_daemon(device_memory="1000M")
    with Wire(daemon.socket) as first, Wire(daemon.socket) as second:
        for wire in first, second:
            wire.send(new_array={"dtype": U8, "shape": [600 * MIB]})
        replies = sorted((wire.receive()[1] for wire in (first, second)), key=lambda r: r.status)
    assert list(map(status_name, replies)) == ["OK", "LIMIT"]
    assert "asks for 600 MiB and uses 600 MiB of its 1000 MiB" in replies[1].message


def test_scratch_counts(start_daemon):
    with start_daemon(device_memory="24M").connect() as gpu:
        x = gpu.zeros(16 * MIB, "uint8")
        with pytest.raises(gpuops.Error, match="quota on device memory"):
            gpu.eval("sort(x + 1)[0]", x=x)
        assert gpu.eval("max(x + 1)", x=x) == 1


@pytest.mark.parametrize("limit", ["device_memory", "pool_memory"])
def test_the_pool_trims_itself_before_it_refuses(start_daemon, limit):
    daemon = start_daemon(idle_slab_seconds=1000, **{limit: "64M"})
    with daemon.connect() as gpu:
        for mebibytes in 40, 30, 50, 10, 64 if limit == "device_memory" else 56:
            assert gpu.zeros(mebibytes * MIB, "uint8").shape == (mebibytes * MIB,)
        with pytest.raises(gpuops.Error, match="64 MiB"):
            gpu.zeros(65 * MIB, "uint8")


def test_a_replaced_array_makes_room_at_once_and_goes_back_when_idle(start_daemon):
    daemon = start_daemon(idle_slab_seconds=1, device_memory="140M")
    with daemon.connect() as gpu:
        for value, mebibytes in enumerate((64, 64, 64, 66, 68, 64)):
            x = gpu.shared(mebibytes * MIB, "uint8")
            x[-1] = value
            gpu.put("x", x)
            assert gpu.eval("x[-1]", x=gpu.named("x")) == value
        wait_until(lambda: daemon.query("status")["memory"]["pool"] == 64 * MIB)


def test_idle_slabs_go_back_to_the_driver(start_daemon):
    daemon = start_daemon(idle_slab_seconds=1)
    with daemon.connect() as gpu:
        arrays = [gpu.zeros(size, "uint8") for size in (100, 5 * MIB)]
        assert daemon.query("status")["memory"]["pool"] == 8 * MIB
        arrays.clear()
        gpu.query("status")
        wait_until(lambda: daemon.query("status")["memory"]["pool"] == 0)


def test_small_arrays_share_slabs_and_stay_apart(start_daemon):
    daemon = start_daemon()
    random = np.random.default_rng(2)
    with daemon.connect() as gpu:
        live = {}
        for number in range(600):
            values = np.full(random.integers(1, 9000), number, np.int32)
            live[number] = gpu.device(values), values
            if random.random() < 0.5:
                del live[random.choice(list(live))]
        for array, values in live.values():
            np.testing.assert_array_equal(array.numpy(), values)
        assert daemon.query("status")["memory"]["pool"] <= 10 * MIB


def test_pinned_memory_that_was_just_freed_can_be_had_again(start_daemon):
    with start_daemon(pinned_memory="48M").connect() as gpu:
        for _ in range(4):
            assert gpu.eval("max(x)", x=gpu.shared(40 * MIB, "uint8")) == 0
        with pytest.raises(gpuops.Error, match="quota on pinned memory"):
            gpu.shared(50 * MIB, "uint8")


@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 17_000, reason="needs 17,000 descriptors"
)
def test_tiny_regions_cannot_use_up_the_daemons_mappings(start_daemon):
    daemon = start_daemon(backend="cpu")
    memory, _ = sealed_memory(4096)
    with contextlib.ExitStack() as stack:
        *full, last = (stack.enter_context(Wire(daemon.socket)) for _ in range(17))
        for wire in full:
            for _ in range(1024):
                handle = wire.call(fd=memory.fileno(), add_region={}).handle
        assert "16384 regions" in last.ask(fd=memory.fileno(), add_region={}).message
        full[-1].call(release={"handles": [handle]})
        assert last.call(fd=memory.fileno(), add_region={}).handle


def test_a_client_with_no_pinned_memory_is_still_served(start_daemon):
    x = np.arange(3_000_000)
    with start_daemon(pinned_memory=0).connect() as gpu:
        for length in [10] * 30 + [x.size]:
            np.testing.assert_array_equal(gpu.eval("x + 1", x=x[:length]), x[:length] + 1)


@pytest.mark.parametrize("limit", ["connections", "max_connections"])
def test_connections(start_daemon, limit):
    daemon = start_daemon(**{limit: 5})
    held = [daemon.connect() for _ in range(5)]
    with pytest.raises(gpuops.Error, match="5") as raised:
        check_served(daemon)
    assert raised.value.status == gpuops.Status.LIMIT
    held.pop().close()
    wait_until(lambda: held[0].query("status")["clients"] == 4)
    check_served(daemon)


@pytest.mark.root
def test_each_uid_has_its_own_quota_and_is_shown(start_daemon):
    daemon = start_daemon(device_memory="8M", sections="[user 60001]\ndevice_memory = 32M\n")

    def allocate():
        with daemon.connect() as gpu:
            try:
                array = gpu.zeros(16 * MIB, "uint8")
            except gpuops.Error:
                return 1
            users = {user["uid"]: user for user in gpu.query("clients")["users"]}
            assert users[60001]["device_bytes"] == array.shape[0]

    assert [exit_status(fork(allocate, uid)) for uid in (60001, 60002)] == [0, 1]
