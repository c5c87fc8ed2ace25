"""Collections: records with a unique key, kept as columns."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from ._arrays import DeviceArray, Member, Named
from ._errors import Error, Status, choice, job_options, uint32
from ._values import NAMES, dtype_number, is_sequence, plain, refuse_mask

if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Literal

    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from ._connection import Connection
    from ._programs import Priority

    ColumnType = DTypeLike | tuple[DTypeLike, int | tuple[int, ...]]
    Records = dict[str, NDArray[Any]]

_Method = TypeVar("_Method", bound=Callable[..., Any])

_U8 = NAMES.index("u8")
_METRICS = ("dot", "cosine", "l2", "hamming")


def _column(name: str, kind: Any) -> tuple[str, int, tuple[int, ...], bool]:
    if isinstance(kind, np.dtype) and kind.kind == "S":
        kind = f"S{kind.itemsize}"
    if isinstance(kind, str) and kind[:1] == "S" and kind[1:].isdecimal():
        return name, _U8, (int(kind[1:]),), True
    dtype, shape = kind if isinstance(kind, tuple) else (kind, ())
    lengths = shape if isinstance(shape, Iterable) else (shape,)
    return name, dtype_number(dtype), tuple(map(operator.index, lengths)), False


def _encode(texts: Any, what: str, width: int | None = None) -> NDArray[np.uint8]:
    """A row of bytes for a string, or a matrix for several, padded with zeroes."""
    if isinstance(texts, np.ndarray):
        texts = texts.tolist()
    is_lone = isinstance(texts, (str, bytes)) or not isinstance(texts, Iterable)
    encoded = []
    for text in [texts] if is_lone else texts:
        if not isinstance(text, str):
            raise Error(Status.INVALID, f"{what} holds text, not {type(text).__name__}")
        if "\0" in text:
            raise Error(Status.INVALID, f"{what} cannot hold a null character: {text[:60]!r}")
        try:
            encoded.append(text.encode())
        except UnicodeEncodeError:
            raise Error(Status.INVALID, f"{what} holds UTF-8, and {text[:60]!r} has none") from None
        if width is not None and len(encoded[-1]) > width:
            size = f"{text[:60]!r} takes {len(encoded[-1])}"
            raise Error(Status.INVALID, f"{what} holds at most {width} bytes, and {size}")
    width = width or max([1, *map(len, encoded)])
    rows = np.array(encoded, f"S{width}").view(np.uint8)
    return rows if is_lone else rows.reshape(-1, width)


def _decode(rows: NDArray[np.uint8], errors: str = "strict") -> NDArray[Any]:
    texts = rows.view(f"S{rows.shape[1]}")[:, 0].tolist()
    return np.array([text.decode(errors=errors) for text in texts], object)


def _could_be_text(rows: NDArray[Any]) -> bool:
    if rows.dtype != np.uint8:
        return False
    try:
        return any("\0" not in text for text in _decode(rows[:1]))
    except UnicodeDecodeError:
        return False


def _listed(values: Any) -> Any:
    """A list for what NumPy would leave as objects: a set, an iterator, a column of pandas."""
    if isinstance(values, (Set, Iterator)):
        return list(values)
    if getattr(getattr(values, "dtype", None), "kind", None) in ("O", "U", "T"):
        refuse_mask(values)
        return np.asarray(values).tolist()
    return values


def _numbers(values: Any, what: str) -> NDArray[Any]:
    try:
        return plain(values)
    except Error as error:
        raise Error(error.status, f"{what}: {error}") from None


def _variable(name: str, value: Any) -> Any:
    if isinstance(value, (int, float, DeviceArray, Named, Member)):
        return value
    value, what = _listed(value), f"the variable '{name}'"
    if isinstance(value[0] if is_sequence(value) and value else value, str):
        return _encode(value, what)
    array = _numbers(value, what)
    # The daemon would take u8 for text.
    return array.astype(np.uint16) if array.dtype == np.uint8 and array.ndim else array


def _naming_changed_columns(method: _Method) -> _Method:
    """A value that is refused may have suited the columns that the collection once had."""

    @functools.wraps(method)
    def checked(self: Collection, /, *args: Any, **keywords: Any) -> Any:
        try:
            return method(self, *args, **keywords)
        except Error as error:
            if error.status == Status.INVALID:
                self._check_columns()
            raise

    return cast("_Method", checked)


class Collection(Named):
    """Made by `Connection.collection`. As a variable `c` of an expression, it has `c["column"]`."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        key: str | None,
        columns: Mapping[str, ColumnType] | None,
        temporary: bool,
        sync: bool,
    ) -> None:
        super().__init__(connection, name)
        if (key is not None or columns is not None) and key not in (columns or {}):
            raise Error(Status.INVALID, f"key must be the name of one of the columns, not {key!r}")
        wanted = [_column(*item) for item in (columns or {}).items()]
        wanted.sort(key=lambda column: column[0] != key)
        self._session = connection._session
        self._sync = sync
        found, _ = self._session.open_collection(name, tuple(wanted), temporary, sync)
        self.key = found[0][0]
        self._description = found
        self._dtypes = {column: dtype for column, dtype, _, _ in found}
        self._shapes = {column: shape for column, _, shape, _ in found}
        self._widths = {column: shape[0] for column, _, shape, is_text in found if is_text}
        #: Each column's type, as `Connection.collection` takes it.
        self.columns: dict[str, Any] = {
            column: f"S{shape[0]}" if is_text else _type(dtype, shape)
            for column, dtype, shape, is_text in found
        }

    def __len__(self) -> int:
        return self._session.open_collection(self.name, (), False, False)[1]

    def __bool__(self) -> bool:
        return len(self) > 0

    def __repr__(self) -> str:
        return f"Collection({self.name!r}, key={self.key!r}, columns={self.columns})"

    def __reduce__(self) -> tuple[object, ...]:
        return Collection, (self._connection, self.name, None, None, False, self._sync)

    def _changed(self) -> Error:
        advice = "with other columns than this object has: open it again"
        return Error(Status.CHANGED, f"@{self.name} has been made anew, {advice}")

    def _check_columns(self) -> None:
        """It takes a request, so only what looks wrong leads here."""
        try:
            found, _ = self._session.open_collection(self.name, (), False, False)
        except Error as error:
            if error.status in (Status.INVALID, Status.NOT_FOUND):  # It is no collection now.
                return
            raise
        if found != self._description:
            raise self._changed() from None

    def _check_types(self, columns: Iterable[str], arrays: Iterable[Any], axes: int) -> None:
        """Each array has so many axes before those of one record's value."""
        for column, array in zip(columns, arrays, strict=True):
            if (
                dtype_number(array.dtype) != self._dtypes.get(column)
                or array.shape[axes:] != self._shapes[column]
            ):
                raise self._changed()

    def _values(self, column: str, values: Any) -> Any:
        if isinstance(values, (DeviceArray, Named)):
            return values
        if column in self._widths:
            return _encode(values, f"the column '{column}'", self._widths[column])
        array = _numbers(_listed(values), f"the column '{column}'")
        return array.reshape(0, *self._shapes.get(column, ())) if array.shape == (0,) else array

    def _keys(self, keys: Any) -> NDArray[Any]:
        self._connection._follow_writers((keys,), copying=True)
        return plain(self._values(self.key, keys))

    def _records(self, columns: Iterable[str], arrays: Iterable[NDArray[Any]]) -> Records:
        """Text and a u8 vector of its length have one type, and only their bytes differ."""
        records = dict(zip(columns, arrays, strict=True))
        for column, array in records.items():
            if column in self._widths:
                try:
                    records[column] = _decode(array)
                except UnicodeDecodeError:
                    self._check_columns()
                    records[column] = _decode(array, "replace")
            elif array.ndim == 2 and _could_be_text(array):
                self._check_columns()
        return records

    @_naming_changed_columns
    def upsert(self, records: Mapping[str, Any] | None = None, /, **columns: Any) -> None:
        """Adds records, all or none. Each replaces any with its key; the last mention wins.

        Every column is given one value, or one for each record.
        """
        given = dict(**({} if records is None else records), **columns)
        if self._connection._writers:
            self._connection._follow_writers(given.values())
        values = {column: self._values(column, given[column]) for column in given}
        self._session.upsert(self.name, values, self._sync)

    @_naming_changed_columns
    def delete(self, keys: Any) -> int:
        """Deletes the records with these keys, and gives how many there were."""
        return self._session.delete_records(self.name, self._keys(keys), self._sync)

    @_naming_changed_columns
    def get(
        self, keys: Any, select: Sequence[str] | None = None, *, missing_ok: bool = False
    ) -> Records:
        """The key column and those in `select`, or else all, with a row for each key.

        A key with no record raises NOT_FOUND, or with `missing_ok` is left out.
        """
        columns = (self.key, *self._others(self.columns if select is None else select))
        handles = self._session.get_records(self.name, self._keys(keys), columns, missing_ok)
        arrays = [DeviceArray(self._connection, handle).numpy() for handle in handles]
        self._check_types(columns, arrays, 1)
        return self._records(columns, arrays)

    def _others(self, select: Iterable[str]) -> tuple[str, ...]:
        names = dict.fromkeys([select] if isinstance(select, str) else select)
        return tuple([name for name in names if name != self.key])

    def search(
        self,
        column: str,
        queries: ArrayLike,
        k: int,
        metric: Literal["dot", "cosine", "l2", "hamming"] = "dot",
        where: str | None = None,
        *,
        variables: Mapping[str, Any] | None = None,
        select: Sequence[str] = (),
        bias: str | None = None,
        columns: int | None = None,
        priority: Priority = "interactive",
        deadline: float | None = None,
    ) -> Any:
        """The `k` best records for a query: "score", the key, and the columns in `select`.

        A matrix of queries gives a list of these. `where` is a bool expression over one record's
        columns and the `variables`. `bias` names a column that is added to the score. With
        `columns`, only the first so many elements of each vector are searched.
        """
        variables = variables or {}
        if columns is not None and columns < 1:
            raise ValueError(f"columns must be at least 1, not {columns}")
        if self._connection._writers:
            self._connection._follow_writers((queries,))
            self._connection._follow_writers(variables.values(), copying=True)
        values = {name: _variable(name, value) for name, value in variables.items()}
        selected = (self.key, *self._others(select))
        arrays = self._session.search_records(
            self.name,
            column,
            queries,
            uint32("k", k),
            choice("metric", metric, _METRICS),
            where,
            values,
            bias,
            uint32("columns", columns or 0),
            selected,
            job_options(priority, deadline),
        )
        self._check_types(selected, arrays[1:], arrays[0].ndim)
        names = ("score", *selected)
        padding = np.inf if metric in ("l2", "hamming") else -np.inf

        def hits(arrays: Sequence[NDArray[Any]]) -> Records:
            if arrays[0][-1] == padding:
                count = np.count_nonzero(arrays[0] != padding)
                arrays = [array[:count] for array in arrays]
            return self._records(names, arrays)

        return hits(arrays) if arrays[0].ndim == 1 else list(map(hits, zip(*arrays, strict=True)))


def _type(dtype: int, shape: tuple[int, ...]) -> Any:
    name = {"i8": "int8", "u8": "uint8"}.get(NAMES[dtype], NAMES[dtype])
    return (name, shape[0] if len(shape) == 1 else shape) if shape else name
