"""One collection, spread over all the daemons of a Dask cluster. docs/dask.md explains it.

usage: python sharded_search.py SCHEDULER [SOCKETS]
"""

import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gpuops.dask
import numpy as np
from distributed import Client

Records = dict[str, np.ndarray]


class ShardedCollection:
    """A record is in the shard that the hash of its key names, and a search asks every shard."""

    def __init__(
        self,
        daemons: list[gpuops.dask.Daemon],
        name: str,
        key: str,
        columns: Mapping[str, Any],
        timeout: float = 60,
    ) -> None:
        self.name, self.key, self.timeout = name, key, timeout
        # Each daemon keeps its shard's number and their count. Without that, a node that is away
        # would lose hits silently, and a new order of the daemons would send keys astray.
        label, count = f"{name}.shard", len(daemons)

        def read_label(gpu: gpuops.Connection) -> list[int] | None:
            try:
                return gpu.get(label).tolist()
            except gpuops.Error as error:
                if error.status != gpuops.Status.NOT_FOUND:
                    raise
                return None

        def write_label(gpu: gpuops.Connection, number: int) -> None:
            gpu.put(label, [number, count])
            gpu.sync()

        labels = self._gather([daemon.submit(read_label) for daemon in daemons])
        if not any(labels):
            self._gather([daemon.submit(write_label, i) for i, daemon in enumerate(daemons)])
            labels = [[i, count] for i in range(count)]
        if any([i, count] not in labels for i in range(count)):
            raise RuntimeError(f"these daemons are not the shards of {name}: they hold {labels}")
        self.shards = [daemons[labels.index([i, count])] for i in range(count)]
        self._gather(
            shard.submit(lambda gpu: len(gpu.collection(name, key, columns)))
            for shard in self.shards
        )

    def _gather(self, futures: Iterable[Any]) -> list[Any]:
        futures = list(futures)
        try:
            return [future.result(self.timeout) for future in futures]
        finally:
            # Or a change that timed out could still run later, after a newer one.
            for future in futures:
                future.cancel()

    def _on_each(self, function: Callable[..., Any], parts: Iterable[Any]) -> list[Any]:
        name = self.name
        return self._gather(
            shard.submit(lambda gpu, part=part: function(gpu.collection(name), part))
            for shard, part in zip(self.shards, parts, strict=True)
        )

    def _masks(self, keys: np.ndarray) -> list[np.ndarray]:
        """For each shard, which keys are its own. Python's hash() differs between processes."""
        hashes = np.array([zlib.crc32(str(key).encode()) for key in keys.tolist()], np.int64)
        return [hashes % len(self.shards) == i for i in range(len(self.shards))]

    def __len__(self) -> int:
        return sum(self._on_each(lambda shard, _: len(shard), [None] * len(self.shards)))

    def upsert(self, **columns: Any) -> None:
        """Atomic within each shard, but not across them. It is safe to repeat."""
        arrays = {name: np.asarray(values) for name, values in columns.items()}
        masks = self._masks(arrays[self.key])
        parts = [{name: array[mask] for name, array in arrays.items()} for mask in masks]
        self._on_each(lambda shard, part: shard.upsert(part), parts)

    def delete(self, keys: Any) -> None:
        keys = np.asarray(keys)
        self._on_each(lambda shard, part: shard.delete(part), [keys[m] for m in self._masks(keys)])

    def search(self, column: str, query: Any, k: int, metric: str = "dot", **more: Any) -> Records:
        """As `Collection.search`, for one query. The k best are among each shard's k best."""
        parts = self._on_each(
            lambda shard, query: shard.search(column, query, k, metric, **more),
            [query] * len(self.shards),
        )
        hits = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = hits["score"] if metric in ("l2", "hamming") else -hits["score"]
        best = np.argsort(order, kind="stable")[:k]
        return {name: values[best] for name, values in hits.items()}


def main(scheduler: str, *sockets: str) -> None:
    vectors = np.random.default_rng(0).standard_normal((10_000, 64), np.float32)
    with Client(scheduler) as client:
        daemons = gpuops.dask.daemons(client, *sockets)
        docs = ShardedCollection(daemons, "sharded", "id", {"id": "i64", "vector": ("f16", 64)})
        docs.upsert(id=np.arange(len(vectors)), vector=vectors)
        best = docs.search("vector", vectors[42], 3, "cosine")["id"][0]
        print(f"{len(docs)} records in {len(daemons)} shards; the nearest to number 42 is {best}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
