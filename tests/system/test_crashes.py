"""Seeded kills and power cuts among several writers. $GPUOPS_CRASHES says how many of each.

Each writer notes every state that its names go through, and the moments at which it asked for one
and learnt that one was on disk. What a daemon finds later must be a state between those."""

import contextlib
import math
import os
import random
import shutil
import signal
import socket
import threading
import time
import zlib

import gpuops
import numpy as np
from faulty_disk import Disk, FaultyDaemon
from harness import Daemon

CRASHES = int(os.environ.get("GPUOPS_CRASHES", "15"))
SEED = int(os.environ.get("GPUOPS_SEED", "0"))


class History:
    def __init__(self, daemon, first):
        self.daemon, self.states = daemon, []
        self.begin(first, since=0)

    def begin(self, state, since=None):
        self.states.append([self.daemon.moment() if since is None else since, math.inf, state])

    def rule_out(self, condition):
        """From now on, no earlier state of that sort may be found."""
        now = self.daemon.moment()
        for each in self.states[:-1]:
            if each[1] > now and condition(each[2]):
                each[1] = now

    def on_disk(self):
        self.rule_out(lambda _: True)

    def allowed(self, moment):
        return [state for since, until, state in self.states if since <= moment < until]


def digest(array):
    return None if array is None else (array.shape, zlib.crc32(array.tobytes()))


class ArrayWriter:
    """Changes two names together. The second has the first's first column."""

    def __init__(self, daemon, seed, number, width, most_rows):
        self.names, self.width, self.most_rows = (f"a{number}", f"b{number}"), width, most_rows
        self.random = np.random.default_rng([SEED, seed, number])
        self.histories = [History(daemon, None), History(daemon, None)]

    def read(self, gpu):
        listed = {each["name"]: each["sharing"] for each in gpu.ls()}
        return [(gpu.get(name), listed[name]) if name in listed else None for name in self.names]

    def check(self, gpu, moment):
        found = self.read(gpu)
        for name, history, state in zip(self.names, self.histories, found, strict=True):
            assert (state and (digest(state[0]), state[1])) in history.allowed(moment), name
        assert not all(found) or np.array_equal(found[0][0][:, 0], found[1][0]), self.names

    def resume(self, gpu):
        self.states = self.read(gpu)
        self.note()
        for history in self.histories:
            history.on_disk()

    def note(self):
        for history, state in zip(self.histories, self.states, strict=True):
            history.begin(state and (digest(state[0]), state[1]))

    def become(self, table):
        sharing = [state[1] if state else "none" for state in self.states]
        self.states = list(zip((table, table[:, 0]), sharing, strict=True))
        self.note()

    def new_rows(self, most):
        count = self.random.integers(1, self.random.choice([2, most]) + 1)
        rows = self.random.integers(0, 1 << 30, (count, self.width), np.int32)
        return rows, dict(zip(self.names, (rows, rows[:, 0].copy()), strict=True))

    def step(self, gpu):
        odds = {"put": 1, "append": 8, "set": 16, "remove": 1, "share": 2, "sync": 10}
        what = self.random.choice([each for each, count in odds.items() for _ in range(count)])
        which = self.random.integers(2)
        table = self.states[0][0] if all(self.states) else None
        if what == "put" or table is None:
            table, values = self.new_rows(self.most_rows)
            self.become(table)
            gpu.put_all(values)
        elif what == "append":
            rows, values = self.new_rows(self.most_rows // 8)
            self.become(np.concatenate([table, rows]))
            gpu.append(values)
        elif what == "set":
            rows, values = self.new_rows(len(table) // 5 + 1)
            numbers = self.random.integers(len(table), size=len(rows))
            table = np.array(table)
            table[numbers] = rows
            self.become(table)
            gpu.set(values, numbers)
        elif what == "remove":
            self.states[which] = None
            self.note()
            gpu.remove(self.names[which])
            self.histories[which].rule_out(bool)
        elif what == "share":
            values, sharing = self.states[which]
            self.states[which] = values, "all" if sharing == "none" else "none"
            self.note()
            gpu.share(self.names[which], self.states[which][1])
            if sharing == "all":
                self.histories[which].rule_out(lambda state: state and state[1] == "all")
        else:
            gpu.sync()
            for history in self.histories:
                history.on_disk()


class RecordWriter:
    """Has 40 keys of a collection that others write too."""

    def __init__(self, daemon, seed, number):
        self.keys = np.arange(40 * number, 40 * number + 40)
        self.random = np.random.default_rng([SEED, seed, number])
        self.history = History(daemon, {})

    def read(self, gpu):
        if "records" not in [each["name"] for each in gpu.ls()]:
            return {}
        found = gpu.collection("records").get(self.keys, missing_ok=True)
        assert (found["vector"] == found["turn"][:, None]).all()
        return dict(zip(found["id"].tolist(), found["turn"].tolist(), strict=True))

    def check(self, gpu, moment):
        assert self.read(gpu) in self.history.allowed(moment)

    def resume(self, gpu):
        columns = {"id": "i64", "turn": "i32", "vector": ("i32", 2000)}
        self.records = gpu.collection("records", key="id", columns=columns)
        self.state = self.read(gpu)
        self.history.begin(self.state)
        self.history.on_disk()

    def step(self, gpu):
        keys = self.random.permutation(self.keys)[: self.random.choice([1, 1, 1, 3, 40])]
        turn, deletes = int(self.random.integers(1 << 30)), self.random.random() < 0.2
        self.state = {key: value for key, value in self.state.items() if key not in keys}
        self.state |= {} if deletes else dict.fromkeys(keys.tolist(), turn)
        self.history.begin(self.state)
        if deletes:
            self.records.delete(keys)
        else:
            vectors = np.full((len(keys), 2000), turn, np.int32)
            self.records.upsert(id=keys, turn=vectors[:, 0], vector=vectors)
        self.history.on_disk()


def turn_away(path, threads):
    """A client waits some seconds for a daemon that went away, but not after a wrong answer."""
    os.unlink(path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        listener.settimeout(0.005)
        while any(thread.is_alive() for thread in threads):
            with contextlib.suppress(OSError), listener.accept()[0] as client:
                client.recv(4096)
                client.sendall(b"\xff" * 64)


def write_until_killed(daemon, writers, seconds):
    failures = []

    def write(writer, gpu):
        try:
            while not killing.is_set():
                writer.step(gpu)
        except gpuops.Error as error:
            if not killing.is_set():
                failures.append(error)

    killing = threading.Event()
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(daemon.connect(timeout=60)) for _ in writers]
        for writer, gpu in zip(writers, connections, strict=True):
            writer.resume(gpu)
        threads = [
            threading.Thread(target=write, args=pair)
            for pair in zip(writers, connections, strict=True)
        ]
        for thread in threads:
            thread.start()
        time.sleep(seconds)
        daemon.process.send_signal(signal.SIGSTOP)
        killing.set()
        daemon.kill()
        turn_away(daemon.socket, threads)
    assert not failures


def check(daemon, writers, moment):
    with daemon.connect() as gpu:
        assert gpu.query("status")["healthy"], daemon.log()
        for writer in writers:
            writer.check(gpu, moment)


def make_writers(daemon, seed):
    shapes = [(3, 40), (100, 400), (256, 2000)]
    arrays = [ArrayWriter(daemon, seed, number, *shape) for number, shape in enumerate(shapes)]
    return [*arrays, RecordWriter(daemon, seed, 3), RecordWriter(daemon, seed, 4)]


def test_kills_lose_nothing_that_was_synced():
    seeded = random.Random(SEED)
    with FaultyDaemon(backend="cpu") as daemon:
        daemon.trace.unlink()
        daemon.moment = time.monotonic_ns
        writers = make_writers(daemon, 0)
        for _ in range(CRASHES):
            write_until_killed(daemon, writers, seeded.uniform(0.02, 0.25))
            check(daemon.start(), writers, daemon.moment())


def test_power_cuts_lose_nothing_that_was_synced():
    seeded = random.Random(SEED)
    for first in range(0, CRASHES, 30):
        with FaultyDaemon(backend="cpu") as daemon, Daemon(backend="cpu") as rebooted:
            writers = make_writers(daemon, first + 1)
            write_until_killed(daemon, writers, 1)
            disk, count = Disk(daemon.trace), min(30, CRASHES - first)
            before_syncs, others = disk.moments()
            moments = seeded.choices(before_syncs, k=count - count // 3)
            for moment in sorted(moments + seeded.choices(others, k=count // 3)):
                rebooted.kill()
                shutil.rmtree(rebooted.state)
                disk.advance(moment)
                disk.cut_power(rebooted.state, seeded)
                check(rebooted.start(), writers, moment)
