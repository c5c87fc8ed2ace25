"""Named functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._arrays import Named
from ._errors import Error, Status, drop_position

if TYPE_CHECKING:
    from ._connection import Connection
    from ._programs import Job, Outputs, Place, Priority, Program

    Call = tuple[Program, tuple[str, ...]]


class Function:
    """Made by `Connection.function`. Each call runs the function that then has the name.

    Arguments go by position or by keyword. Pass a parameter called `out`, `place`, `priority` or
    `deadline` by position, since those keywords are the options of `Connection.eval`.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._named = Named(connection, name)
        self._calls: dict[tuple[object, ...], Call] = {}
        self.name = name
        self._describe()

    def _describe(self) -> None:
        import json

        description = json.loads(self._connection._session.query(f"function {self.name}"))
        self.parameters: tuple[str, ...] = tuple(description["parameters"])
        self.result_count: int = description["result_count"]
        self._may_be_outdated = False

    def _note_error(self, error: Error) -> None:
        drop_position(error)
        # It may have been replaced by one with another count of results.
        self._may_be_outdated |= error.status == Status.INVALID

    def _prepare(self, positional: int, keywords: tuple[str, ...], result_count: int) -> Call:
        from .bundles import quote

        names = tuple(f"a{i}" for i in range(positional + len(keywords)))
        prefixes = [""] * positional + [f"{quote(keyword)}=" for keyword in keywords]
        text = f"call({', '.join(['f', *map(str.__add__, prefixes, names)])})"
        if result_count > 1:
            results = ", ".join(f"r{i}" for i in range(result_count))
            text = f"{results} = {text}; {results}"
        return self._connection.prepare(text), ("f", *names)

    def _bind(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Program, Any]:
        if self._may_be_outdated:
            with self._connection._preparing():
                self._describe()
        key = len(args), tuple(keywords), self.result_count
        if key not in self._calls:
            with self._connection._preparing():
                self._calls[key] = self._calls.get(key) or self._prepare(*key)
        program, names = self._calls[key]
        return program, dict(zip(names, (self._named, *args, *keywords.values()), strict=True))

    def __call__(
        self,
        /,
        *args: Any,
        out: Outputs = None,
        place: Place = "host",
        priority: Priority = "interactive",
        deadline: float | None = None,
        **keywords: Any,
    ) -> Any:
        """Gives the result, or a tuple if there are several."""
        while True:
            program, variables = self._bind(args, keywords)
            try:
                return program(
                    variables, out=out, place=place, priority=priority, deadline=deadline
                )
            except Error as error:
                self._note_error(error)
                if error.status == Status.INVALID:
                    self._describe()
                if error.status != Status.INVALID or self.result_count == program.result_count:
                    raise

    def submit(
        self,
        /,
        *args: Any,
        out: Outputs = None,
        place: Place = "host",
        priority: Priority = "interactive",
        deadline: float | None = None,
        **keywords: Any,
    ) -> Job:
        """If the function now has another count of results, this job fails and later ones work."""
        program, variables = self._bind(args, keywords)
        job = program.submit(variables, out=out, place=place, priority=priority, deadline=deadline)
        job._on_error = self._note_error
        return job

    def __reduce__(self) -> tuple[object, ...]:
        return Function, (self._connection, self.name)

    def __repr__(self) -> str:
        return f"Function({self.name!r})"
