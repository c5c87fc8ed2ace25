"""Turns among uids, whatever the executor, and slices that follow measured time."""

import contextlib
import os
import selectors

import numpy as np
import pytest
from harness import BACKEND
from wire import Wire, status_name

ROWS = 400_000 if BACKEND == "cuda" else 20_000
# A GPU answers 16 single queries in one slice, and their uid would then be idle until Python has
# sent more. With so many in each job it always has some waiting.
QUERIES = 128 if BACKEND == "cuda" else 1


def searcher(stack, daemon, uid):
    """A connection that searches a matrix of its own."""
    os.seteuid(uid)
    try:
        wire = stack.enter_context(Wire(daemon.socket))
    finally:
        os.seteuid(os.getuid())
    rows = f"astype(sin(arange({ROWS}.0)[:, None] * sin(arange(128.0))), f32)"
    x = wire.call(run={"expression": rows, "results": [{"new_array": True}]}).values[0]
    args = [{"name": "x", "array": x.array}]
    wire.job = {"expression": f"search(x, x[1:{1 + QUERIES}], 3)[1]", "args": args}
    return wire


def assert_first_has_about_half(wires):
    """Of nine searchers."""
    done = dict.fromkeys(wires, 0)
    with selectors.DefaultSelector() as selector:
        for wire in wires:
            selector.register(wire.socket, selectors.EVENT_READ, wire)
            for _ in range(16):
                wire.send(run=wire.job)
        while sum(done.values()) < 600:
            for key, _ in selector.select():
                wire = key.data
                assert status_name(wire.receive()[1]) == "OK"
                wire.send(run=wire.job)
                done[wire] += 1
    assert 0.3 < done[wires[0]] / sum(done.values()) < 0.7, "a share for each would be 0.11"


@pytest.mark.root
def test_searching_more_matrices_gets_a_uid_no_more_time(start_daemon):
    daemon = start_daemon()
    with contextlib.ExitStack() as stack:
        assert_first_has_about_half([searcher(stack, daemon, uid) for uid in [60001] + [60002] * 8])


def test_slow_data_is_cut_into_more_slices(start_daemon):
    """A remainder takes longer the further apart the exponents are, which no estimate knows."""
    daemon = start_daemon(tier="interpreter")
    length = 50_000 if BACKEND == "cuda" else 1500
    with daemon.connect() as gpu:
        remainder = gpu.prepare("max(x[:, None] % y, axis=1)")

        def slices_for(dividend, divisor):
            x, y = (
                gpu.eval(f"zeros({length}, f64) + {v}", place="device") for v in (dividend, divisor)
            )
            before = daemon.counter("slices")
            result = remainder(x=x, y=y, place="device")
            count = daemon.counter("slices") - before
            assert gpu.eval("all(r == e)", r=result, e=np.float64(dividend % divisor))
            return count

        quick = min(slices_for(7.0, 3.0) for _ in range(3))
        assert slices_for(1e300, 3e-300) > 2 * quick


@pytest.mark.parametrize("text", ["sum(sin(x))", "sum(reshape(x, (-1, 1000)), axis=0)"])
def test_where_slices_are_cut_changes_no_bit(start_daemon, text):
    """Another connection's work changes the measured times, and with them the cuts."""
    daemon = start_daemon()
    length = 200_000_000 if BACKEND == "cuda" else 3_000_000
    with daemon.connect() as gpu, daemon.connect() as other:
        x = gpu.eval(f"astype(sin(arange({length}.0)) * 1000, f32)", place="device")
        alone = gpu.eval(text, x=x, place="device")
        busy = other.prepare("search(x, q, 1)").submit(
            x=other.zeros((ROWS, 16), "f32"), q=other.zeros((100_000, 16), "f32"), place="device"
        )
        for _ in range(3):
            assert gpu.eval("all(a == b)", a=alone, b=gpu.eval(text, x=x, place="device"))
        busy.cancel()
