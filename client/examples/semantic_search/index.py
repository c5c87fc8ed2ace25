"""Passages in SQLite, with their vectors in named arrays that all workers share.

SQLite is the record and the arrays are a cache of it. A passage's id is its row in the arrays.
A deleted passage keeps an empty row in the table, so that its id is never given out again.
"""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import gpuops
import numpy as np
from numpy.typing import NDArray

WIDTH = 384
SCHEMA = """
CREATE TABLE IF NOT EXISTS tenants (id INTEGER PRIMARY KEY, name TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS passages
    (id INTEGER PRIMARY KEY, tenant INTEGER, text TEXT, vector BLOB);
"""
T = TypeVar("T")


class Index:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.gpu = gpuops.connect()  # in a forked worker, it connects anew by itself
        with self._database() as database:
            database.executescript(SCHEMA)
        # Names are shared by all of a user's processes, so each database has its own.
        file = path.stat()
        self.vectors, self.tenants, self.alive = (
            f"passages.{file.st_dev:x}.{file.st_ino:x}.{column}"
            for column in ("vectors", "tenants", "alive")
        )
        self._load()

    @contextmanager
    def _database(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Writers take turns, which keeps the arrays in step with the table."""
        with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
            if write:
                database.execute("BEGIN IMMEDIATE")
            yield database

    def _load(self) -> None:
        with self._database(write=True) as database:
            (count,) = database.execute("SELECT ifnull(max(id) + 1, 0) FROM passages").fetchone()
            vectors = np.zeros((count, WIDTH), np.float16)
            tenants, alive = np.zeros(count, np.int32), np.zeros(count, bool)
            select = "SELECT id, tenant, vector FROM passages WHERE tenant IS NOT NULL"
            for row, tenant, vector in database.execute(select):
                vectors[row] = np.frombuffer(vector, np.float16)
                tenants[row], alive[row] = tenant, True
            self.gpu.put_all({self.vectors: vectors, self.tenants: tenants, self.alive: alive})

    def _with_arrays(self, action: Callable[[], T]) -> T:
        """Loads the arrays again if the daemon has lost them."""
        try:
            return action()
        except gpuops.Error as error:
            if error.status != gpuops.Status.NOT_FOUND:
                raise
        self._load()
        return action()

    @staticmethod
    def _tenant_id(database: sqlite3.Connection, name: str) -> int:
        found = database.execute("SELECT id FROM tenants WHERE name = ?", [name]).fetchone()
        return int(found[0]) if found else -1

    def is_new(self) -> bool:
        with self._database() as database:
            return database.execute("SELECT 1 FROM tenants").fetchone() is None

    def add(self, tenant: str, text: str, vector: NDArray[Any]) -> int:
        vector = vector.astype(np.float16)

        def append() -> int:
            with self._database(write=True) as database:
                database.execute("INSERT OR IGNORE INTO tenants (name) VALUES (?)", [tenant])
                number = self._tenant_id(database, tenant)
                row = self.gpu.append(
                    {self.vectors: vector, self.tenants: np.int32(number), self.alive: True}
                )
                passage = row, number, text, vector.tobytes()
                database.execute("INSERT INTO passages VALUES (?, ?, ?, ?)", passage)
                return row

        return self._with_arrays(append)

    def delete(self, tenant: str, row: int) -> bool:
        def hide() -> bool:
            with self._database(write=True) as database:
                key = row, self._tenant_id(database, tenant)
                erase = "UPDATE passages SET tenant = NULL, text = NULL, vector = NULL"
                if not database.execute(f"{erase} WHERE id = ? AND tenant = ?", key).rowcount:
                    return False
                self.gpu.set(self.alive, [row], [False])
                return True

        return self._with_arrays(hide)

    def search(self, tenant: str, vector: NDArray[Any], k: int) -> list[dict[str, object]]:
        with self._database() as database:
            number = self._tenant_id(database, tenant)
            scores, rows = self._with_arrays(
                lambda: self.gpu.search(
                    self.vectors,
                    vector,
                    k,
                    metric="cosine",
                    where="(tenant == t) & alive",
                    tenant=self.gpu.named(self.tenants),
                    alive=self.gpu.named(self.alive),
                    t=number,
                )
            )
            # Row -1 fills the list when there are too few candidates, and has no text.
            select = "SELECT text FROM passages WHERE id = ? AND tenant = ?"
            return [
                {"id": row, "score": score, "text": text}
                for score, row in zip(scores.tolist(), rows.tolist(), strict=True)
                for (text,) in database.execute(select, [row, number])
            ]
