"""Memory that other libraries and processes use in place: DLPack, and named shared arrays."""

import gc
import os
import shutil
import signal
import socket

import numpy as np
import pytest
from descriptor_store import DaemonWithStore, hand_over, handing_over
from harness import BACKEND, Daemon, wait_until
from kernel_harness import connect_as, refused
from numpy.testing import assert_array_equal
from wire import Wire, status_name
from workloads import LONG, LONG_INPUT, exit_status, fork

MIB = 1 << 20
ALICE, BOB = 60001, 60002


def borrow(array):
    """With the library that can use this backend's memory."""
    return (pytest.importorskip("cupy") if BACKEND == "cuda" else np).from_dlpack(array)


def on_host(borrowed):
    return borrowed.get() if BACKEND == "cuda" else borrowed


def pool_bytes(daemon):
    return daemon.query("status")["memory"]["pool"]


@pytest.fixture(scope="module")
def daemon():
    with Daemon(idle_slab_seconds=0) as started:
        yield started


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection
        for array in connection.ls():
            connection.remove(array["name"])


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3, 2), (700, 1001)])
def test_a_loan_has_the_arrays_type_and_values(gpu, dtype, shape):
    values = np.random.default_rng(1).integers(0, 100, shape).astype(dtype)
    gpu.put("x", values)
    neighbour = gpu.device([1, 2, 3])
    for array in (gpu.named("x"), gpu.device(values)):
        assert_array_equal(on_host(borrow(array)), values, strict=True)
    assert neighbour.numpy().tolist() == [1, 2, 3]


def test_a_loan_is_the_same_memory(gpu):
    gpu.put("x", np.zeros(MIB))
    gpu.append({"x": np.ones(MIB)})  # a second slab
    for array in (gpu.named("x"), gpu.device(gpu.named("x"))):
        borrowed = borrow(array)
        borrowed[-1] += 5
        assert on_host(borrowed)[-1] == gpu.eval("x[-1]", x=array) >= 6
    borrowed = borrow(gpu.named("x"))
    gpu.set("x", [0], [7.0])
    assert on_host(borrowed)[0] == 7


def test_a_bundles_arrays_share_one_mapping(daemon, gpu):
    arrays = {"fc.weight": np.eye(3, dtype=np.float32), 'a "b"': np.arange(5), "": np.int8(3)}
    gpu.put("w", arrays)
    with handing_over(daemon):  # so that its header has to be read again
        daemon.process.send_signal(signal.SIGUSR2)
    bundle, descriptors = gpu.named("w"), len(os.listdir("/proc/self/fd"))
    state = {key: borrow(bundle[key]) for key in bundle.keys()}  # noqa: SIM118
    assert BACKEND == "cuda" or len(os.listdir("/proc/self/fd")) == descriptors + 2
    for key, values in arrays.items():
        assert_array_equal(on_host(state[key]), values, strict=True)
    assert bundle["fc.weight"].shape == (3, 3) and bundle["fc.weight"].numpy().trace() == 3
    with refused("INVALID", "bias"):
        borrow(bundle["bias"])


def test_a_loan_keeps_its_values_and_its_charge():
    with Daemon(idle_slab_seconds=0) as daemon:
        with daemon.connect() as gpu:
            gpu.put("replaced", np.full(MIB, 1))
            gpu.put("removed", np.full(MIB, 2))
            arrays = [gpu.named("replaced"), gpu.named("removed")]
            arrays += [gpu.device(np.full(MIB, 3)), gpu.device(np.full(10, 4))]
            loans = list(map(borrow, arrays))
            gpu.put("replaced", np.zeros(MIB))
            for name in ("replaced", "removed"):
                gpu.remove(name)
        del arrays
        wait_until(lambda: pool_bytes(daemon) == 26 * MIB)
        with daemon.connect() as gpu:
            others = [gpu.device(np.full(length, 9)) for length in (MIB, 10, MIB)]
            gpu.put("other", others[0])
        assert [set(on_host(loan).tolist()) for loan in loans] == [{1}, {2}, {3}, {4}]
        del loans[1:]
        gc.collect()
        wait_until(lambda: pool_bytes(daemon) == 16 * MIB)
        daemon.kill()
        assert (on_host(loans[0]) == 1).all()


def test_what_a_borrower_writes_is_saved(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as gpu:
        gpu.put_all({"ended": np.zeros(3), "synced": np.zeros(3)})
        gpu.sync()
        ended, synced = borrow(gpu.named("ended")), borrow(gpu.named("synced"))
        ended += 1
        synced += 2
        assert on_host(ended)[0] + on_host(synced)[0] == 3
        del ended
        gpu.sync()
    daemon.kill()
    with daemon.start().connect() as gpu:
        assert (gpu.get("ended")[0], gpu.get("synced")[0]) == (1, 2)


@pytest.mark.parametrize("restart", ["handover", "crash"])
@pytest.mark.parametrize("was_synced", [False, True])
def test_what_a_borrower_wrote_before_a_restart_is_saved(restart, was_synced):
    with DaemonWithStore() as daemon, daemon.connect() as gpu:
        gpu.put("x", np.zeros(3))
        gpu.sync()
        borrowed, ended = borrow(gpu.named("x")), borrow(gpu.named("x"))
        del ended
        if was_synced:
            gpu.sync()
        borrowed += 1
        assert on_host(borrowed)[0] == 1
        if restart == "crash":
            daemon.crash_and_restart()
        else:
            hand_over(daemon)
        daemon.ctl("sync")
        daemon.kill()
        with Daemon(state_folder=shutil.copytree(daemon.state, daemon.folder / "copy")) as copy:
            assert copy.connect().get("x").tolist() == [1] * 3


def test_an_array_whose_loan_has_ended_is_not_saved_again_at_a_restart(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as gpu:
        gpu.put("x", np.zeros(3))
        assert on_host(borrow(gpu.named("x")))[0] == 0
        gpu.sync()
        hand_over(daemon)
        gpu.sync()
        assert daemon.counter("disk_bytes_written") == 0


def test_a_device_array_on_loan_does_not_become_a_name(gpu):
    array = gpu.device(np.zeros(MIB))
    borrowed = borrow(array)
    gpu.put("x", array, take=True)
    gpu.set("x", [0], [5])
    borrowed += 1
    assert on_host(borrowed)[:2].tolist() == [1, 1]
    assert gpu.get("x")[:2].tolist() == [5, 0]


def test_an_array_that_grows_during_a_loan_is_charged_once():
    with Daemon(idle_slab_seconds=0, device_memory="64M") as daemon, daemon.connect() as gpu:
        gpu.put("x", gpu.device(np.ones((40, MIB), np.uint8)), take=True)
        borrowed = borrow(gpu.named("x"))
        gpu.append({"x": np.zeros(MIB, np.uint8)})
        assert pool_bytes(daemon) <= 50 * MIB
        gpu.remove("x")
        assert pool_bytes(daemon) >= 40 * MIB and on_host(borrowed).all()
        del borrowed
        wait_until(lambda: pool_bytes(daemon) == 0)


def test_lent_memory_serves_no_other_array_after_a_handover(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as gpu:
        neighbour, lent = gpu.device([0] * 10), gpu.device([4] * 10)
        borrowed = borrow(lent)
        hand_over(daemon)
        del lent
        later = [gpu.device([9] * 10) for _ in range(3)]
        assert on_host(borrowed).tolist() == [4] * 10
        assert gpu.eval("sum(a + b)", a=neighbour, b=later[0]) == 90


@pytest.mark.root
def test_only_the_owner_can_borrow(daemon):
    with connect_as(daemon, ALICE) as alice, connect_as(daemon, BOB) as bob:
        alice.put("x", [1, 2])
        alice.share("x", "all")
        alice.shared(4, name="ring")
        with refused("DENIED", "only its owner"):
            bob.named(f"{ALICE}/x").__dlpack__()
        with refused("DENIED"):
            bob.shared(name=f"{ALICE}/ring")
        alice.remove("x")
        alice.remove("ring")


def test_descriptors_that_are_never_received_stay_charged(daemon, gpu):
    gpu.put("x", np.zeros(MIB))
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with Wire(daemon.socket) as wire, theirs, ours:
        assert status_name(wire.ask(borrow={"source": {"named": "x"}})) == "INVALID"
        wire.call(fd=theirs.fileno(), borrow={"source": {"named": "x"}})
        ours.shutdown(socket.SHUT_RDWR)
        gpu.remove("x")
        assert (held := pool_bytes(daemon)) >= 8 * MIB
    wait_until(lambda: pool_bytes(daemon) <= held - 8 * MIB)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_object_with_dlpack_is_an_argument(gpu):
    values = np.arange(12.0).reshape(3, 4)
    assert_array_equal(gpu.eval("x + 1", x=OnlyDLPack(values.T)), values.T + 1)
    assert_array_equal(gpu.eval("x + 1", x=OnlyDLPack(borrow(gpu.device(values)))), values + 1)
    copy = np.from_dlpack(on_device := gpu.device(values), device="cpu", copy=True)
    copy += 1
    assert_array_equal(on_device.numpy(), values)


@pytest.mark.gpu
def test_pytorch_and_jax_borrow(gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    gpu.eval("astype(arange(6), bf16)", out=gpu.named("x"))
    tensor = torch.from_dlpack(gpu.named("x"))
    assert tensor.is_cuda and tensor.dtype == torch.bfloat16
    tensor += 1
    torch.cuda.synchronize()
    assert gpu.eval("sum(astype(x, f32))", x=gpu.named("x")) == 21
    assert jnp.from_dlpack(gpu.named("x")).tolist() == [1, 2, 3, 4, 5, 6]
    assert gpu.eval("sum(t * j)", t=tensor.float(), j=jnp.ones(6)) == 21


# Named shared arrays


def test_processes_open_the_same_shared_array(daemon, gpu):
    def produce():
        with daemon.connect() as own:
            own.shared((2, 3), "uint8", name="frames")[1] = 7

    assert exit_status(fork(produce)) == 0
    frames = gpu.shared((2, 3), "uint8", name="frames")
    gpu.eval("x[1] + 1", x=frames, out=frames[0])
    with daemon.connect() as other:
        assert other.shared(name="frames").tolist() == [[8] * 3, [7] * 3]
        with refused("EXISTS"):
            other.shared(dtype="f32", name="frames")
    assert [(each["name"], each["kind"]) for each in gpu.ls()] == [("frames", "shared")]
    gpu.remove("frames")
    assert gpu.eval("sum(x)", x=frames) == 45
    assert not gpu.shared((2, 3), "uint8", name="frames").any()


def test_a_name_that_a_connection_opens_twice_is_one_array(daemon, gpu):
    first, second = (gpu.shared(MIB, "int32", name="twice") for _ in range(2))
    total, fill = gpu.prepare("sum(x)"), gpu.prepare("x + 1")
    assert total(x=first) == 0
    pinned = daemon.query("status")["memory"]["pinned"]
    assert total(x=second) == 0
    assert daemon.query("status")["memory"]["pinned"] <= pinned

    # A part that is not aligned is copied, which has to wait for the job that writes it.
    busy = gpu.prepare(LONG).submit(x=LONG_INPUT[: len(LONG_INPUT) // 16])
    fill.submit(x=first, out=first)
    assert total(x=second[1:3]) == 2 and busy.done()
    del first
    assert total(x=second) == MIB


def test_a_shared_name_is_used_only_as_what_it_is(gpu):
    gpu.shared(4, name="ring")
    gpu.put("plain", [1])
    with refused("EXISTS", r"as f32 of shape \(4,\)"):
        gpu.shared(5, name="ring")
    with refused("EXISTS", "no shared array"):
        gpu.shared(1, name="plain")
    with refused("NOT_FOUND"):
        gpu.shared(name="absent")
    for call in (
        lambda: gpu.get("ring"),
        lambda: gpu.eval("x + 1", x=gpu.named("ring")),
        lambda: gpu.append({"ring": [1]}),
        lambda: gpu.set("ring", [0], [1]),
        lambda: gpu.named("ring").__dlpack__(),
    ):
        with refused("INVALID", "shared"):
            call()


def test_a_shared_name_outlives_the_daemon_and_counts_against_the_quota():
    with DaemonWithStore(pinned_memory="8M") as daemon, daemon.connect() as gpu:
        ring = gpu.shared(MIB, "uint8", name="ring")
        with refused("LIMIT", "pinned"):
            gpu.shared(7 * MIB, "uint8", name="more")
        hand_over(daemon)
        daemon.crash_and_restart()
        ring[5] = 3
        assert gpu.eval("sum(x)", x=gpu.shared(name="ring")) == 3
