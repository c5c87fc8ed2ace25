"""A job's result is the same alone and in a batch, whatever its companions do."""

import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import gpuops
import numpy as np
import pytest
from encoder import encoder
from harness import BACKEND, Daemon
from oracle import values
from random_expressions import EVERYTHING, NUMBERS, Case
from test_between_users import ALICE, BOB, acting_as
from test_handover import faulting_daemon
from wire import HEADER, Wire, inline, messages, status_name, to_numpy
from workloads import sealed_memory

CASES = int(os.environ.get("GPUOPS_BATCH_CASES", "40"))
# Their bits depend on the order of their operations.
INEXACT = [
    "sum(astype({a}, {float}) * 0.37, axis={axes})",
    "mean({a} * {b}, axis={axis}, keepdims={flag})",
    "prod(astype({a}, {float}) / 3, axis={axis})",
    "cumsum(astype({a}, {float}) / 3, axis={axis})",
]


@pytest.fixture(scope="module")
def server():
    with Daemon() as daemon:
        yield daemon


@contextlib.contextmanager
def connections(server):
    """Three connections, of three uids where that can be."""
    with contextlib.ExitStack() as stack:
        made = [stack.enter_context(Wire(server.socket))]
        for uid in ALICE, BOB:
            with acting_as(uid) if os.getuid() == 0 else contextlib.nullcontext():
                made.append(stack.enter_context(Wire(server.socket)))
        yield made


@pytest.fixture
def wires(server):
    with connections(server) as made:
        yield made


def argument(name, value):
    if isinstance(value, str):
        return {"name": name, "named": value}
    if isinstance(value, np.ndarray | np.generic):
        return inline(value, name)
    return {"name": name, {bool: "truth", int: "integer", float: "real"}[type(value)]: value}


def run(text, **variables):
    return {"run": {"expression": text, "args": [argument(*item) for item in variables.items()]}}


def publish(server, arrays):
    """Gives the names under which every uid reads the arrays."""
    with server.connect() as gpu:
        for name, array in arrays.items():
            gpu.put(name, array)
            gpu.share(name, "all")
    return {name: f"{os.getuid()}/{name}" for name in arrays}


def send_together(wire, requests):
    frames = []
    for request in requests:
        message = messages()["gpuops.Request"](**request).SerializeToString()
        wire.last_id += 1
        frames.append(HEADER.pack(len(message), wire.last_id, 0) + message)
    wire.socket.sendall(b"".join(frames))
    return range(wire.last_id - len(requests) + 1, wire.last_id + 1)


def together(wires, requests):
    """Deals the requests out to the connections, all at once. Gives the replies, in order."""
    numbers = [send_together(wire, requests[i :: len(wires)]) for i, wire in enumerate(wires)]
    replies = [None] * len(requests)
    for i, wire in enumerate(wires):
        received = [wire.receive() for _ in numbers[i]]
        assert [number for number, _ in received] == list(numbers[i])
        replies[i :: len(wires)] = [reply for _, reply in received]
    return replies


def alone(wire, requests):
    """A job of low priority joins no batch."""
    return [wire.ask(**request, priority="BATCH") for request in requests]


def shared_batches(server):
    return sum(server.query("metrics")["histograms"]["batch_jobs"]["counts"][1:])


def repeat_until(condition):
    """Yields until the condition holds."""
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        yield


def same_bits(reply, expected):
    assert (reply.status, len(reply.values)) == (expected.status, len(expected.values)), reply
    for got, wanted in zip(reply.values, expected.values, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if got.data != wanted.data:
            a, b = to_numpy(got), to_numpy(wanted)
            np.testing.assert_array_equal(a, b)
            assert (np.signbit(a) == np.signbit(b))[a == a].all()


def close_to(tolerance):
    def compare(reply, expected):
        assert reply.status == expected.status == 0, reply.message
        for got, wanted in zip(reply.values, expected.values, strict=True):
            np.testing.assert_allclose(to_numpy(got), to_numpy(wanted), tolerance, tolerance)

    return compare


def check_batches(server, wires, requests, compare=same_bits, seconds=5.0):
    """Repeats the requests until three batches have held several. Says whether they have."""
    expected, before = alone(wires[0], requests), shared_batches(server)
    deadline = time.monotonic() + seconds
    while True:
        for reply, wanted in zip(together(wires, requests), expected, strict=True):
            compare(reply, wanted)
        if (is_batched := shared_batches(server) >= before + 3) or time.monotonic() > deadline:
            return is_batched


def variants(case, names, count):
    """The case's request with other numbers and data. The last has extreme values, such as NaN."""

    def vary(value, is_extreme):
        if not isinstance(value, np.ndarray):
            return case.random.choice([value, *(n for n in NUMBERS[:5] if type(n) is type(value))])
        if is_extreme and value.dtype.kind == "f":
            return values(case.rng, value.shape, value.dtype.type)
        return case.rng.permutation(value.ravel()).reshape(value.shape)

    own = {name: value for name, value in case.variables.items() if name not in names}
    return [
        run(case.text, **names, **{name: vary(it, i == count - 1) for name, it in own.items()})
        for i in range(count)
    ]


def is_batchable(wire, request):
    asked = {**request["run"], "expression": "explain:" + request["run"]["expression"]}
    reply = wire.ask(run=asked)
    return reply.status == 0 and b"batched: yes" in reply.values[0].data


def check_random_expressions(server, wires, seeds):
    batched = 0
    for seed in seeds:
        case = Case(seed, EVERYTHING + INEXACT * 4)
        if any(np.size(value) > 5000 for value in case.variables.values()):
            continue
        case.text += ", cumsum(x0 != 0)"  # so that it is not express
        resident = {name: case.variables[name] for name in case.resident if name != "x0"}
        requests = variants(case, publish(server, resident), case.random.choice([7, 12, 20]))
        if not is_batchable(wires[0], requests[0]):
            continue
        try:
            # New ones, since a bad index keeps a connection out of batches for a while.
            with connections(server) as fresh:
                batched += check_batches(server, fresh, requests, seconds=0.3)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {case.text}") from error
    return batched


def test_random_expressions(server, wires):
    batched = check_random_expressions(server, wires, range(CASES))
    print(f"{batched} of {CASES} expressions ran in batches")
    assert batched >= CASES // 8


ORDERED = [
    ("sum(x * s), sum(x)", (5003,)),
    ("sum(x * s, 0), sum(x, 0)", (700, 3)),
    ("sum(x * s, 0), prod(x, 0)", (270, 16)),
    ("(x - mean(x, 1, keepdims=True)) / std(x, 1, keepdims=True) * s", (3, 2500)),
    ("softmax(x * s), topk(x, 5)[1], argsort(x)", (5, 333)),
    ("cumsum(x * s, 1), cumsum(x, 0)", (3, 1500)),
    ("take(x, argmax(x * s, 0), 0) + arange(49).reshape(7, 7), histogram(x, 4, (0, 1))[0]", (5, 7)),
    ("concatenate((astype(x, f16) * s, ones(3, f16))), sort(x)", (499,)),
    ("assign(x, s_[1:-1, ::2], s), assign(base, s_[0], x[1]), cumprod(x, 1), median(x)", (5, 7)),
    ("searchsorted(sort(base), x), searchsorted(sort(x), base), interp(x, sort(x), base)", (30,)),
]


@pytest.mark.parametrize(("text", "shape"), ORDERED)
def test_each_kind_of_step_keeps_its_bits(server, wires, text, shape):
    rng = np.random.default_rng(0)
    base = publish(server, {"base": rng.standard_normal(shape, np.float32)})
    # Short requests arrive together.
    shifts = rng.standard_normal((14, 9), np.float32)
    shifts[3] = np.nan
    # A running sum keeps a plan from being express.
    text = f"x = base + sort(t)[4]; {text}, cumsum(t)"
    assert check_batches(server, wires, [run(text, t=t, s=rng.random(), **base) for t in shifts])


@pytest.mark.parametrize("text", ["x @ w", "w.T @ x[0]", "x.T @ x", "w.T[:5] @ x.T", "x[1] @ w"])
def test_products_keep_their_bound(server, wires, text):
    rng = np.random.default_rng(0)
    w = publish(server, {"w": rng.random((40, 150), np.float32)})
    data = rng.random((14, 3, 40), np.float32)
    requests = [run(f"sort(({text}) * s), cumsum(x)", x=x, s=rng.random(), **w) for x in data]
    assert check_batches(server, wires, requests, close_to(1e-5))


def test_an_encoder_runs_in_batches_and_as_a_graph(server, wires):
    text, weights = encoder(layers=1, width=32, heads=4, words=100, dtype=np.float32)
    names, rng = publish(server, weights), np.random.default_rng(0)
    mask = np.arange(8) < 6
    requests = [run(text, ids=ids, mask=mask, **names) for ids in rng.integers(100, size=(12, 8))]
    before, deadline = server.counter("graph_launches"), time.monotonic() + 60
    assert check_batches(server, wires, requests, close_to(1e-4))
    while BACKEND == "cuda" and server.counter("graph_launches") < before + 10:
        assert time.monotonic() < deadline
        check_batches(server, wires, requests, close_to(1e-4))


LOOK_UP = "sort(take(table, i, 0) * s)"


@pytest.fixture
def look_ups(server, wires):
    rng = np.random.default_rng(0)
    table = publish(server, {"table": rng.random((50, 9))})
    requests = [run(LOOK_UP, i=i, s=rng.random(), **table) for i in rng.integers(50, size=(18, 4))]
    assert check_batches(server, wires, requests)
    return table, requests


def test_a_bad_index_ends_its_job_alone(server, wires, look_ups):
    table, requests = look_ups
    requests[5] = run(LOOK_UP, i=np.array([0, 1, 77, 2]), s=1.5, **table)
    expected, before = alone(wires[0], requests), server.counter("batches_repeated")
    for _ in repeat_until(lambda: server.counter("batches_repeated") > before):
        with Wire(server.socket) as fresh:
            replies = together([wires[1], fresh], requests)
        assert [i for i, reply in enumerate(replies) if reply.status] == [5]
        assert "index 77 is out of range for an axis of length 50" in replies[5].message
        for reply, wanted in zip(replies, expected, strict=True):
            same_bits(reply, wanted)


def test_a_cancellation_or_a_hang_up_ends_its_jobs_alone(server, wires, look_ups):
    _, requests = look_ups
    wire, expected, cancelled = wires[1], alone(wires[0], requests), 0
    for victim in list(range(len(requests))) * 2:
        with Wire(server.socket) as leaving:
            send_together(leaving, requests)
        cancel = {"cancel": {"request": wire.last_id + 1 + victim}}
        numbers = send_together(wire, [*requests, cancel])
        replies = dict(wire.receive() for _ in numbers)
        for i, wanted in enumerate(expected):
            if i == victim and status_name(replies[numbers[i]]) == "CANCELLED":
                cancelled += 1
            else:
                same_bits(replies[numbers[i]], wanted)
    assert cancelled


def test_one_client_batches_with_itself(server, look_ups):
    with Wire(server.socket) as wire:
        assert check_batches(server, [wire], look_ups[1])


def test_jobs_that_depend_on_each_other_keep_their_order(server):
    with server.connect() as gpu:
        program = gpu.prepare("cumsum(sort(x)) % 1009")
        arrays = [gpu.device(np.arange(8) * k) for k in range(1, 4)]
        expected, before = [array.numpy() for array in arrays], shared_batches(server)
        rng = np.random.default_rng(0)
        for _ in repeat_until(lambda: shared_batches(server) >= before + 10):
            jobs = []
            for source, target in rng.integers(3, size=(40, 2)):
                jobs.append(program.submit(x=arrays[source], out=arrays[target]))
                expected[target] = np.cumsum(np.sort(expected[source])) % 1009
            for job in jobs:
                job.wait()
            for array, wanted in zip(arrays, expected, strict=True):
                assert array.numpy().tolist() == wanted.tolist()


def test_jobs_with_other_named_arrays_do_not_mix(server, wires):
    rng = np.random.default_rng(0)
    names = list(publish(server, {f"t{i}": rng.permutation(30) for i in range(2)}).values())
    requests = [
        run("cumsum(x + t)", x=rng.integers(9, size=30), t=names[i // 3 % 2]) for i in range(24)
    ]
    assert check_batches(server, wires, requests)


@pytest.mark.root
def test_uids_share_a_batch_and_each_pays(server, wires, look_ups):
    def seconds():
        return {user["uid"]: user["gpu_seconds"] for user in server.query("clients")["users"]}

    def large_batches():
        return sum(server.query("metrics")["histograms"]["batch_jobs"]["counts"][3:])

    before, paid = large_batches(), seconds()
    # Neither has more than four jobs.
    for _ in repeat_until(lambda: large_batches() > before):
        together(wires[1:], look_ups[1][:8])
    assert all(seconds()[uid] > paid[uid] for uid in (ALICE, BOB))


def test_the_steps_before_a_search_are_batched(server, wires):
    rng = np.random.default_rng(0)
    rows = publish(server, {"rows": rng.random((300, 8), np.float32)})
    text = "q = softmax(cumsum(sort(cumsum(sort(x * s))))); sum(q), search(rows, q, 3)[1], q * 2"
    data = rng.random((12, 8), np.float32)
    assert check_batches(server, wires, [run(text, x=x, s=rng.random(), **rows) for x in data])


def test_attention_keeps_its_bound(server, wires):
    rng = np.random.default_rng(0)
    keys = publish(server, {"k": rng.random((2, 5, 8)).astype(np.float16)})
    data = rng.random((12, 2, 5, 8)).astype(np.float16)
    requests = [run("sort(attention(x, k, x))", x=x, **keys) for x in data]
    assert check_batches(server, wires, requests, close_to(2e-3))


def test_jobs_that_meet_in_two_mappings_of_one_memfd_keep_their_order(server):
    with Wire(server.socket) as wire:
        file, memory = sealed_memory(4096)
        regions = [wire.call(fd=file.fileno(), add_region={}).handle for _ in range(2)]

        def add_one(place):
            def at(place):
                where = {"region": regions[place % 2], "offset": place * 16}
                return {**where, "dtype": inline(np.int64(0))["dtype"], "shape": [2]}

            other_mapping = {**at(place + 1), "region": regions[place % 2]}
            arguments = {"args": [at(place)], "results": [other_mapping]}
            return {"run": {"expression": "cumsum(x) - arange(2) * x + 1", **arguments}}

        for _ in range(10):
            memory[:] = bytes(4096)
            assert not any(reply.status for reply in together([wire], [*map(add_one, range(40))]))
            assert np.frombuffer(memory[640:656], np.int64).tolist() == [40, 40]
        memory.close()
        file.close()


def test_top_shows_the_size_of_a_clients_batches(server, wires, look_ups):
    with ThreadPoolExecutor() as pool:
        top = pool.submit(server.ctl, "--json", "top", "--interval", "0.2")
        while not top.done():
            together(wires, look_ups[1])
    sizes = [client["batch_size"] for client in json.loads(top.result().stdout)]
    assert 1 < max(filter(None, sizes)) <= len(look_ups[1])
    assert None in sizes


@pytest.mark.parametrize(
    ("text", "size", "verdicts"),
    [
        ("x + 1", 8, ["express: yes", "batched: no, it is express"]),
        ("cumsum(sort(x))", 8, [" sort ", " scan ", "express: no", "batched: yes"]),
        ("x[:, None] @ x[None]", 300, ["x (f32)  -> temporary at 0 (f32)"]),
        ("x[x > 0]", 8, ["planned then", "batched: no, a shape depends on its data"]),
        ("sort(x), x + 1", 1 << 20, ["result 2", "express: no", "batched: no"]),
    ],
)
def test_explain(server, text, size, verdicts):
    with server.connect() as gpu:
        said = gpu.explain(text, x=np.ones(size, np.float32))
    assert [verdict for verdict in verdicts if verdict not in said] == [], said
    if size == 8:
        assert server.ctl("explain", text, "x=f32:1,1,1,1,1,1,1,1").stdout == said


def test_explain_runs_nothing_and_refuses_what_eval_would(server):
    with server.connect() as gpu:
        assert "gather" in gpu.explain("x[i]", x=np.ones(3), i=np.array([9]))
        with pytest.raises(gpuops.Error, match="no value is given for 'y'"):
            gpu.explain("x + y", x=1)
        with pytest.raises(gpuops.Error, match="an explanation is one result"):
            gpu.eval("explain: x + 1", x=np.ones(3), out=gpu.named("kept"))


def test_jobs_that_fit_a_quota_one_at_a_time_still_fit(start_daemon):
    """Each has 128 KiB of temporaries, and the quota is one slab of scratch."""
    daemon = start_daemon(device_memory="2M")
    text = "y = zeros(1 << 14, f64) + x[0]; sort(cumsum(sort(cumsum(sort(x)))))[0] + y[i]"
    requests = [run(text, x=np.arange(4.0) + k, i=np.array([k])) for k in range(60)]
    with Wire(daemon.socket) as wire:
        assert not any(reply.status for reply in alone(wire, requests))
        assert check_batches(daemon, [wire], requests)


def test_a_launch_that_is_postponed_is_made_later(tmp_path):
    x = np.arange(3000) % 7
    requests = [run("cumsum(sort(cumsum(x * s) % 11)[::-1] + 1) * 2", x=x, s=s) for s in range(9)]
    with faulting_daemon(tmp_path, POSTPONES="1") as server, connections(server) as wires:
        for s, reply in enumerate(alone(wires[0], requests)):
            wanted = np.cumsum(np.sort(np.cumsum(x * s) % 11)[::-1] + 1) * 2
            np.testing.assert_array_equal(to_numpy(reply.values[0]), wanted)
        assert check_batches(server, wires, requests)
