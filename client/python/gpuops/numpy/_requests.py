"""Evaluates pending nodes, in as few requests as the limits of an expression allow."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._arrays import DeviceArray, Named
from .._errors import Error, Status
from ._device import connection
from ._dtypes import NAMES
from ._nodes import HOST_BYTES, TRACED, Cheap, Node, Number, Text, TupleNode, in_order

MAX_RESULTS, MAX_VARIABLES = 16, 64
# These leave room below the daemon's 16 KiB and 1,024 steps.
MAX_LENGTH, MAX_NODES = 12_000, 256

# The shape of a node until its data tells.
UNKNOWN = (-1,)

# What NumPy raises for the mistakes that only data shows, by words of the daemon's message.
_DATA_ERRORS = (
    ("out of range for an axis", IndexError),
    ("singular", np.linalg.LinAlgError),
    ("not positive definite", np.linalg.LinAlgError),
    ("did not converge", np.linalg.LinAlgError),
    ("negative", ValueError),
    ("broadcast", ValueError),
)

_REFERENCES_OF_A_LIST = next(map(sys.getrefcount, [object()]))


class _Request:
    """One request, with as many of the nodes that some targets need as fit, from the earliest."""

    def __init__(self, targets: Sequence[Node]) -> None:
        self.variables: dict[str, Any] = {}
        self.nodes: list[Node] = []
        # Identities must stay unique while this is written, though other threads evaluate nodes.
        self.operands: list[tuple[Node | Number, ...]] = []
        self.text = Text(_Binder(self.variables).bind)
        self.is_whole = False
        for node, operands in in_order(targets):
            self.text.add(node, operands)
            if self._is_over() and self.nodes and not _is_item(operands):
                return
            self.nodes.append(node)
            self.operands.append(operands)
        self.is_whole = True

    def _is_over(self) -> bool:
        return (
            len(self.variables) > MAX_VARIABLES
            or self.text.length > MAX_LENGTH
            or len(self.nodes) >= MAX_NODES
        )

    def uses(self) -> dict[int, int]:
        counts: dict[int, int] = {}
        for operands in self.operands:
            for key in map(id, operands):
                counts[key] = counts.get(key, 0) + 1
        return counts

    def wanted_later(self) -> list[Node]:
        """The nodes that an array or another pending node refers to, the latest first.

        Reference counts tell this at no cost to each operation. A wrong guess changes no value: a
        node is then kept for nothing, or computed twice.
        """
        uses = self.uses()
        counts = list(map(sys.getrefcount, self.nodes))
        wanted = []
        for node, count in zip(reversed(self.nodes), reversed(counts), strict=True):
            if count - _REFERENCES_OF_A_LIST > uses.get(id(node), 0):
                if isinstance(node, Cheap):
                    uses.update(dict.fromkeys(map(id, node.operands), -1))
                else:
                    wanted.append(node)
        return wanted

    def first_targets(self) -> list[Node]:
        """What to evaluate first, so that the rest is smaller."""
        uses = self.uses()
        return self.wanted_later() or [node for node in self.nodes if id(node) not in uses]

    def run(self, targets: Sequence[Node]) -> None:
        wanted = self.wanted_later() if len(self.nodes) > 1 else []
        results = [*dict.fromkeys([*targets, *wanted])][:MAX_RESULTS]
        text = self.text.ending_in(results)
        places = tuple([None if 0 <= node.nbytes <= HOST_BYTES else ... for node in results])
        gpu = connection()
        try:
            program = gpu._programs.get(text) or gpu._remember(text)
            made = program.run((), self.variables, places, None)
        except Error as error:
            raise _translated(error) from None
        for node, data in zip(results, made, strict=True):
            # The library's memory for a result is shared with the daemon, and so with a fork.
            data = data.copy() if type(data) is np.ndarray else DeviceArray(gpu, data)
            if node.shape == UNKNOWN:
                node.shape = data.shape
                data = np.asarray(data) if node.nbytes <= HOST_BYTES else data
            node.set_data(data)


class _Binder:
    """Numbers are variables too, so that a new value needs no new text or plan."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables

    def bind(self, operand: Node | Number) -> str:
        name = f"v{len(self._variables)}"
        self._variables[name] = operand.data if isinstance(operand, Node) else operand
        if isinstance(operand, Node) and type(operand.data) is Named:
            return f"expect({name},{operand.shape},{NAMES[operand.dtype]},'a named array')"
        return name


def _is_item(operands: tuple[Node | Number, ...]) -> bool:
    return bool(operands) and type(operands[0]) is TupleNode


def _translated(error: Error) -> Exception:
    message = error.message
    if message.startswith(("line ", "column ")):  # of text that the user never saw
        message = message.partition(": ")[2]
    for words, kind in _DATA_ERRORS:
        if error.status == Status.INVALID and words in message:
            return kind(message)
    return Error(error.status, message)


def evaluate(nodes: Iterable[Node]) -> None:
    pending = [node for node in nodes if node.data is None]
    for node in pending:
        if node.depth == TRACED:
            raise TypeError("a traced array has no values, so no branch or shape can depend on it")
    for first in range(0, len(pending), MAX_RESULTS):
        while targets := [n for n in pending[first : first + MAX_RESULTS] if n.data is None]:
            request = _Request(targets)
            if request.is_whole:
                request.run(targets)
            else:
                earlier = request.first_targets()
                del request
                evaluate(earlier)
