"""The one device, which is the daemon that this process is connected to."""

from __future__ import annotations

import enum

from .._connection import Connection, connect


class Device(enum.Enum):
    DAEMON = "gpuopsd"


_current: dict[Device, Connection] = {}


def connection() -> Connection:
    """The connection that arrays use. Unless `use` gave one, `gpuops.connect()` makes it."""
    return _current.get(Device.DAEMON) or _current.setdefault(Device.DAEMON, connect())


def use(gpu: Connection) -> None:
    """Makes all threads use this connection. Arrays in device memory work only with their own."""
    if not isinstance(gpu, Connection):
        raise TypeError(f"use takes what gpuops.connect gives, not {type(gpu).__name__}")
    _current[Device.DAEMON] = gpu


def check_device(device: object) -> None:
    if device is not None and device is not Device.DAEMON:
        raise ValueError(f"the only device is {Device.DAEMON}, not {device!r}")
