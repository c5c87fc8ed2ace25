"""A daemon whose disk fails on demand, and what a power cut leaves of it: see faulty_disk.c."""

import contextlib
import struct

from harness import PRIVATE, Daemon

CREATE, WRITE, TRUNCATE, RENAME, UNLINK, SYNC_BEGINS, SYNC_ENDS = range(7)
HEADER = struct.Struct("4Q")
SECTOR = 512


class FaultyDaemon(Daemon):
    def __init__(self, **options):
        super().__init__(**options)
        self.env["LD_PRELOAD"] = str(PRIVATE / "faulty-disk.so")
        self.env["GPUOPS_FAULTY_DISK"] = str(self.folder)
        self.env["ASAN_OPTIONS"] = self.env.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
        self.trace = self.folder / "trace"
        self.trace.touch()

    def moment(self):
        return self.trace.stat().st_size

    @contextlib.contextmanager
    def failing(self, call, errno, files=""):
        (self.folder / call).symlink_to(f"{errno} {files}")
        try:
            yield
        finally:
            (self.folder / call).unlink()


class Node:
    """A file or the folder: what is surely on disk, and the changes that may be."""

    def __init__(self, synced):
        self.synced, self.unsynced, self.synced_count = synced, [], 0

    def sync(self, count):
        while self.synced_count < count:
            apply(self.synced, *self.unsynced.pop(0))
            self.synced_count += 1


def apply(target, place, value):
    if isinstance(target, dict):
        target.update(value)
    elif value is None:
        target[place:] = b""
    else:
        target.extend(bytes(max(0, place - len(target))))
        target[place : place + len(value)] = value


def torn(place, value, random):
    """The sectors of a write that reached the disk."""
    for sector in range(place // SECTOR * SECTOR, place + len(value), SECTOR):
        if random.random() < 0.8:
            start = max(sector, place)
            yield start, value[start - place : sector + SECTOR - place]


class Disk:
    """Replays a trace. Each change that was not synced may be kept, dropped or torn, whatever
    became of the others."""

    def __init__(self, trace):
        self.trace, self.moment = memoryview(trace.read_bytes()), 0
        self.nodes, self.names, self.syncs = {0: Node({})}, {}, {}

    def moments(self):
        """Those just before a sync ends, when the most is in doubt, and all others."""
        at, before_syncs, others = 0, [], []
        while at < len(self.trace):
            event, _, _, size = HEADER.unpack_from(self.trace, at)
            (before_syncs if event == SYNC_ENDS else others).append(at)
            at += HEADER.size + size
        return before_syncs, others

    def advance(self, moment):
        while self.moment < moment:
            event, inode, number, size = HEADER.unpack_from(self.trace, self.moment)
            self.moment += HEADER.size + size
            data = self.trace[self.moment - size : self.moment]
            if event == CREATE:
                self.nodes[inode] = Node(bytearray())
            node = self.nodes[inode]
            if event in (WRITE, TRUNCATE):
                node.unsynced.append((number, data if event == WRITE else None))
            elif event == SYNC_BEGINS:
                self.syncs[number] = node, node.synced_count + len(node.unsynced)
            elif event == SYNC_ENDS:
                Node.sync(*self.syncs[number])
            else:
                name, *renamed = bytes(data).decode().split()
                change = {name: node if event == CREATE else None}
                change |= {new: self.names[name] for new in renamed}
                self.names |= change
                self.nodes[0].unsynced.append((0, change))

    def cut_power(self, folder, random):
        luck = random.choice([0, 0.5, 0.9])
        names = dict(self.nodes[0].synced)
        for _, change in self.nodes[0].unsynced:
            if random.random() < 0.5:
                names |= change
        folder.mkdir()
        for name, node in names.items():
            if not node:
                continue
            content = bytearray(node.synced)
            for place, value in node.unsynced:
                if random.random() < luck:
                    is_whole = value is None or random.random() < 0.5
                    for piece in [(place, value)] if is_whole else torn(place, value, random):
                        apply(content, *piece)
            (folder / name).write_bytes(content)
