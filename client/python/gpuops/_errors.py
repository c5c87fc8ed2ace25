"""Statuses, the exception that carries one, and checks of a call's options and variables."""

import enum
import math
import operator
from typing import TYPE_CHECKING, Any, SupportsIndex

# Making an enum would be a sixth of a first result's time. So in this package a status is a plain
# int, and `status_enum` makes the public class from these when it is first needed.
if TYPE_CHECKING:
    from collections.abc import Mapping
    from enum import IntEnum as _Numbers
else:
    _Numbers = object


class Status(_Numbers):
    """The numbers of gpuops.h, which explains them."""

    OK = 0
    INVALID = 1
    NOT_FOUND = 2
    EXISTS = 3
    DENIED = 4
    NO_MEMORY = 5
    LIMIT = 6
    UNSUPPORTED = 7
    NO_DAEMON = 8
    OUTCOME_UNKNOWN = 9
    GONE = 10
    TIMEOUT = 11
    INTERRUPTED = 12
    DEADLINE = 13
    CANCELLED = 14
    COMPILE_FAILED = 15
    KERNEL_FAULT = 16
    DEVICE_FAILED = 17
    PROTOCOL = 18
    UNKNOWN_PROGRAM = 19
    CHANGED = 20
    DISK_FAILED = 21


_enums: list[type[Status]] = []


def status_enum() -> type[Status]:
    """Should a thread or a signal handler make it at the same time, both give the first one."""
    if not _enums:
        members = {name: number for name, number in vars(Status).items() if name.isupper()}
        make: Any = enum.IntEnum
        made = make("Status", members, module="gpuops")
        made.__doc__ = Status.__doc__
        _enums.append(made)
    return _enums[0]


class Error(Exception):
    """A failed call. The text names the cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.message = message
        try:
            self.status: Status | int = status_enum()(status)
        except ValueError:  # from a newer daemon
            self.status = status

    def __str__(self) -> str:
        return self.message


class CompilerWarning(UserWarning):
    """What the compiler said about source that it accepted."""


def drop_position(error: Error) -> None:
    """For an expression that this package wrote, where a column means nothing to the caller."""
    if error.message.startswith("column "):
        error.message = error.message.partition(": ")[2]
        error.args = error.args[0], error.message


def choice(option: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise Error(Status.INVALID, f"{option} must be one of {', '.join(choices)}, not {value!r}")
    return choices.index(value)


def uint32(option: str, value: SupportsIndex) -> int:
    number = operator.index(value)
    if not 0 <= number < 1 << 32:
        raise Error(Status.INVALID, f"{option} must be from 0 to {(1 << 32) - 1}, not {number}")
    return number


def milliseconds(option: str, seconds: float | None) -> int:
    """The library takes 0 for no limit."""
    if seconds is None:
        return 0
    if not seconds > 0:
        raise Error(Status.INVALID, f"{option} must be above 0 seconds, or None, not {seconds}")
    return math.ceil(min(seconds * 1000, (1 << 32) - 1))


def job_options(priority: str, deadline: float | None) -> tuple[int, int] | None:
    if priority == "interactive" and deadline is None:
        return None
    return choice("priority", priority, ("interactive", "batch")), milliseconds(
        "deadline", deadline
    )


def add_variables(args: dict[str, Any], variables: "Mapping[str, Any]") -> None:
    if args and (twice := args.keys() & variables.keys()):
        raise Error(Status.INVALID, f"{min(twice)!r} is given both in the dict and as a keyword")
    args.update(variables)
