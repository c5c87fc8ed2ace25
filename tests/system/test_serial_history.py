"""Changes to names from several processes, across handovers, have one order that explains them."""

import pickle
import random
import time
from typing import NamedTuple

import gpuops
import numpy as np
import pytest
from descriptor_store import hand_over
from harness import wait_until
from workloads import exit_status, fork

NAMES = "abc"
MODULUS = 1_000_003
KINDS = ["put"] * 2 + ["append", "append_both", "set", "remove", "swap"] + ["mix", "read"] * 3


class Event(NamedTuple):
    operation: tuple
    outcome: object
    began: int = 0
    ended: int = 0


def perform(gpu, kind, a, b, number):
    x, y = gpu.named(a), gpu.named(b)
    calls = {
        "put": lambda: gpu.put(a, np.array([number])),
        "append": lambda: gpu.append({a: [number]}),
        "append_both": lambda: gpu.append({a: [number], b: [-number]}),
        "set": lambda: gpu.set(a, [-1], [number]),
        "remove": lambda: gpu.remove(a),
        "swap": lambda: gpu.eval("y, x", x=x, y=y, out=(x, y)),
        "mix": lambda: gpu.eval(f"(3 * x + sum(y) + n) % {MODULUS}", x=x, y=y, n=number, out=x),
        "read": lambda: [tuple(each.tolist()) for each in gpu.eval("x, y", x=x, y=y)],
    }
    try:
        result = calls[kind]()
    except gpuops.Error as error:
        return error.status.name
    return result if kind in ("append", "append_both", "read") else None


def model(names, kind, a, b, number):
    """Gives the outcome, and the names that change. A name is a tuple, or None."""
    x, y = names[a], names[b]
    if kind == "put":
        return None, {a: (number,)}
    if x is None or (y is None and kind in ("append_both", "swap", "mix", "read")):
        return "NOT_FOUND", {}
    if kind == "append_both" and len(x) != len(y):
        return "INVALID", {}
    return {
        "append": lambda: (len(x), {a: (*x, number)}),
        "append_both": lambda: (len(x), {a: (*x, number), b: (*y, -number)}),
        "set": lambda: (None, {a: (*x[:-1], number)}),
        "remove": lambda: (None, {a: None}),
        "swap": lambda: (None, {a: y, b: x}),
        "mix": lambda: (None, {a: tuple((3 * v + sum(y) + number) % MODULUS for v in x)}),
        "read": lambda: ([x, y], {}),
    }[kind]()


def has_serial_order(histories):
    """Searches the orders in which no event comes before one that ended before it began."""
    states = {((0,) * len(histories), (None,) * len(NAMES))}
    for _ in range(sum(map(len, histories))):
        following = set()
        for places, values in states:
            next_events = {p: h[places[p]] for p, h in enumerate(histories) if places[p] < len(h)}
            first_end = min(event.ended for event in next_events.values())
            names = dict(zip(NAMES, values, strict=True))
            for process, event in next_events.items():
                outcome, changes = model(names, *event.operation)
                if event.began <= first_end and outcome == event.outcome:
                    moved = tuple(at + (p == process) for p, at in enumerate(places))
                    following.add((moved, tuple({**names, **changes}.values())))
        states = following
    return bool(states)


def test_the_check_finds_a_lost_update():
    def history(final):
        start = [Event(("put", name, name, 1), None, 0, 1) for name in "ab"]
        mix = Event(("mix", "a", "b", 0), None, 2, 3)
        return [[*start, mix, Event(("read", "a", "b", 0), [(final,), (1,)], 4, 5)], [mix]]

    assert has_serial_order(history(13))
    assert not has_serial_order(history(4))


@pytest.mark.parametrize("seed", [1, 2])
def test_a_history_with_handovers_is_serial(start_daemon, tmp_path, seed):
    daemon, processes = start_daemon(), range(4)

    def work(process):
        choose, history = random.Random(f"{seed}/{process}"), []
        with daemon.connect() as gpu:
            while not (tmp_path / "stop").exists():
                operation = choose.choice(KINDS), *choose.sample(NAMES, 2), choose.randrange(10**6)
                began = time.monotonic_ns()
                outcome = perform(gpu, *operation)
                history.append(Event(operation, outcome, began, time.monotonic_ns()))
        (tmp_path / str(process)).write_bytes(pickle.dumps(history))

    def serve_some():
        before = daemon.counter("request_errors")
        # A fifth of the calls fail, and none of the test's own queries.
        wait_until(lambda: daemon.counter("request_errors") > before + 100, 60)

    workers = [fork(lambda process=process: work(process)) for process in processes]
    try:
        for _ in range(3):
            serve_some()
            hand_over(daemon)
        serve_some()
    finally:
        (tmp_path / "stop").touch()
    assert [exit_status(worker) for worker in workers] == [0] * len(workers)
    histories = [pickle.loads((tmp_path / str(process)).read_bytes()) for process in processes]
    events = [event for history in histories for event in history]
    succeeded = {event.operation[0] for event in events if not isinstance(event.outcome, str)}
    assert succeeded == set(KINDS)
    assert {e.outcome for e in events if isinstance(e.outcome, str)} <= {"NOT_FOUND", "INVALID"}
    assert has_serial_order(histories)
