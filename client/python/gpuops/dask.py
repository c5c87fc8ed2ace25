"""Runs functions beside the daemons of a Dask cluster's nodes.

for daemon in gpuops.dask.daemons(client):
    future = daemon.submit(lambda gpu, x: gpu.eval("sum(x)", x=x), x)
"""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import stat
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from distributed import Client, Future
from distributed.comm.addressing import get_address_host

from ._connection import Connection, connect
from ._errors import Error, Status

__all__ = ["Daemon", "connection", "daemons"]

_Result = TypeVar("_Result")
_Identity = tuple[str, int, int]

_thread = threading.local()


def connection(socket: str) -> Connection:
    """The calling thread's own, so that a worker's threads need not take turns at one."""
    connections: dict[str, Connection] = vars(_thread)
    if socket not in connections:
        connections[socket] = connect(socket, label="dask")
    return connections[socket]


def _call(function: Callable[..., _Result], socket: str, /, *args: Any) -> _Result:
    return function(connection(socket), *args)


@dataclasses.dataclass(frozen=True)
class Daemon:
    """Made by `daemons`. The workers of `hosts` reach it at `socket`.

    Where only some of a host's workers do, their own addresses stand in place of the host's.
    """

    client: Client = dataclasses.field(repr=False)
    socket: str
    hosts: tuple[str, ...]

    def submit(self, function: Callable[..., _Result], /, *args: Any) -> Future[_Result]:
        """Runs `function(connection, *args)` on one of those workers.

        If that worker dies before the result is fetched, Dask runs the function again on another,
        and waits for one if there is none.
        """
        future: Future[_Result] = self.client.submit(
            _call, function, self.socket, *args, workers=list(self.hosts), pure=False
        )
        return future


def _find_sockets(pattern: str) -> dict[_Identity, str]:
    """A socket has the same identity in every container of its node."""
    node = Path("/proc/sys/kernel/random/boot_id").read_text()
    found = {}
    for path in sorted(glob.glob(pattern)):
        with contextlib.suppress(FileNotFoundError):  # a link to a socket whose daemon has stopped
            if stat.S_ISSOCK((file := os.stat(path)).st_mode):
                found[node, file.st_dev, file.st_ino] = os.path.abspath(path)
    return found


def daemons(client: Client, sockets: str | os.PathLike[str] = "/run/gpuops/*.sock") -> list[Daemon]:
    """Each daemon that a present worker reaches, once. `sockets` is a glob pattern on the nodes."""
    pattern = os.fspath(sockets)
    by_worker = client.run(_find_sockets, pattern)
    paths: dict[_Identity, str] = {}
    hosts: dict[_Identity, set[str]] = {}
    by_host: dict[str, list[dict[_Identity, str]]] = {}
    for worker, found in by_worker.items():
        by_host.setdefault(get_address_host(worker), []).append(found)
    for worker, found in sorted(by_worker.items()):
        host = get_address_host(worker)
        for identity, path in found.items():
            if paths.setdefault(identity, path) == path:
                # Containers that share an address may each have another daemon at one path.
                is_hosts = all(other.get(identity) == path for other in by_host[host])
                hosts.setdefault(identity, set()).add(host if is_hosts else worker)
    if not paths:
        count = len(by_worker)
        raise Error(Status.NO_DAEMON, f"none of {count} Dask workers has a socket at {pattern}")
    return [Daemon(client, path, tuple(sorted(hosts[key]))) for key, path in paths.items()]
