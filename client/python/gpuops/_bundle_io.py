"""Moves bundles from files and dicts to the device, and back."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ._arrays import BUNDLE, FUNCTION, Bundle
from ._errors import Error, Status
from ._values import NAMES, numpy_dtype
from .bundles import LENGTH_BYTES, METADATA, Tensor, header_of, tensors_of

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from numpy.typing import NDArray

    from . import _core
    from ._arrays import DeviceArray
    from ._connection import Connection

    Contents = tuple[dict[str, Tensor], dict[str, str]]

_ALIGNMENT = 256
_PIECE_BYTES = 16 << 20
_MAX_HEADER_BYTES = 100_000_000
# The daemon's limits, which it could check only after the whole upload.
_MAX_BUNDLE_ARRAYS = 16384
_MAX_BUNDLE_HEADER_BYTES = 4 << 20
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RuntimeError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
)


def _offsets(header_bytes: int, sizes: Iterable[int]) -> tuple[list[int], int]:
    """Where each tensor lies on the device, and the size of the whole."""
    offsets, end = [], header_bytes
    for size in sizes:
        offsets.append(end + -end % _ALIGNMENT if size else end)
        end = offsets[-1] + size
    return offsets, end


def upload(connection: Connection, arrays: Mapping[str, Any]) -> NDArray[np.uint8] | DeviceArray:
    """The bundle's aligned bytes. A large one is put together on the device."""
    connection._follow_writers(arrays.values(), copying=True)
    if len(arrays) > _MAX_BUNDLE_ARRAYS:
        limit = f"at most {_MAX_BUNDLE_ARRAYS} arrays, not {len(arrays)}"
        raise Error(Status.LIMIT, f"a bundle has {limit}")
    tensors = tensors_of(arrays)
    header = header_of(tensors, getattr(arrays, "metadata", None))
    if len(header) > _MAX_BUNDLE_HEADER_BYTES:
        limit = f"at most {_MAX_BUNDLE_HEADER_BYTES} bytes, not {len(header)}"
        raise Error(Status.LIMIT, f"a bundle's header has {limit}")
    offsets, size = _offsets(len(header), (tensor.data.size for tensor in tensors.values()))
    parts = [np.frombuffer(header, np.uint8), *(tensor.data for tensor in tensors.values())]
    whole = np.zeros(size, np.uint8) if size <= _PIECE_BYTES else connection.zeros(size, np.uint8)
    for offset, part in zip([0, *offsets], parts, strict=True):
        if isinstance(whole, np.ndarray):
            whole[offset : offset + part.size] = part
        else:
            whole.write(part, offset)
    return whole


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) != len(pairs):
        raise ValueError("a key is repeated")
    return entries


def _parse(text: bytes) -> tuple[list[tuple[str, Any]], dict[str, str]]:
    """A header's entries in the file's order, and its metadata."""
    entries = json.loads(text, object_pairs_hook=_unique)
    metadata = entries.pop(METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise ValueError(f"{METADATA} is not an object of strings")
    return sorted(entries.items(), key=lambda item: item[1]["data_offsets"]), metadata


def _read(snapshot: _core.Handle, offset: int, shape: Any, dtype: Any) -> NDArray[Any]:
    array = np.empty(shape, dtype)
    snapshot.read(offset, array.reshape(-1).view(np.uint8))
    return array


def _read_header(snapshot: _core.Handle) -> bytes:
    return _read(snapshot, LENGTH_BYTES, int(_read(snapshot, 0, (), np.uint64)), np.uint8).tobytes()


def read_keys(snapshot: _core.Handle, name: str) -> list[str]:
    if snapshot.kind() not in (BUNDLE, FUNCTION):
        raise Error(Status.INVALID, f"@{name} is no bundle, and has no keys")
    return [key for key, _ in _parse(_read_header(snapshot))[0]]


def download(snapshot: _core.Handle, generation: int) -> Bundle:
    header = _read_header(snapshot)
    entries, metadata = _parse(header)
    sizes = (entry["data_offsets"][1] - entry["data_offsets"][0] for _, entry in entries)
    offsets, _ = _offsets(LENGTH_BYTES + len(header), sizes)
    bundle = Bundle(
        (
            key,
            _read(
                snapshot, offset, entry["shape"], numpy_dtype(NAMES.index(entry["dtype"].lower()))
            ),
        )
        for (key, entry), offset in zip(entries, offsets, strict=True)
    )
    bundle.generation, bundle.metadata = generation, metadata
    return bundle


def _detail(cause: Exception) -> str:
    return str(cause) if isinstance(cause, ValueError) else repr(cause)


def _read_safetensors(path: Path) -> Contents:
    """The daemon checks each dtype and shape."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if not 0 < length <= min(size - LENGTH_BYTES, _MAX_HEADER_BYTES):
            raise ValueError("it does not start with a header's length")
        entries, metadata = _parse(file.read(length))
        data = np.asarray(np.memmap(file, np.uint8, "r"))[LENGTH_BYTES + length :]
    tensors, position = {}, 0
    for key, entry in entries:
        start, end = entry["data_offsets"]
        if start != position or end < start:
            raise ValueError(f"the array {key!r} overlaps another, or follows a gap")
        tensors[key] = Tensor(entry["dtype"], entry["shape"], data[start:end])
        position = end
    if position != data.size:
        raise ValueError(f"it is {'cut short' if position > data.size else 'too long'}")
    return tensors, metadata


def _read_shards(path: Path) -> Contents:
    shards = json.loads(path.read_bytes(), object_pairs_hook=_unique)["weight_map"]
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for name in dict.fromkeys(shards.values()):
        if "/" in name:
            raise ValueError("each shard must be a file in the index's own folder")
        try:
            found, own_metadata = _read_safetensors(path.parent / name)
        except _MALFORMED as cause:
            raise ValueError(f"the shard {name}: {_detail(cause)}") from None
        if any(shards.get(key) != name for key in found):
            raise ValueError(f"the shard {name} has an array that the index does not place there")
        tensors |= found
        metadata = metadata or own_metadata
    if len(tensors) != len(shards):
        raise ValueError(f"it lists {len(shards)} arrays, but its shards have {len(tensors)}")
    return tensors, metadata


def _read_npz(path: Path) -> Contents:
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                arrays = _unique([(key, archive[key]) for key in archive.files])
        except OSError as cause:  # A damaged offset makes a seek fail.
            raise ValueError(str(cause)) from None
    for key, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise ValueError(f"its member {key!r} is not a .npy file")
    # NumPy saves bf16 as two bytes of no type.
    halves = {key: array for key, array in arrays.items() if array.dtype == "V2"}
    tensors = tensors_of(arrays | {key: array.view(np.uint16) for key, array in halves.items()})
    return tensors | {key: tensors[key]._replace(dtype="BF16") for key in halves}, {}


def read(path: str | os.PathLike[str]) -> Bundle:
    name = os.fspath(path).lower()
    reader, sort = _read_safetensors, "a safetensors file"
    if name.endswith(".index.json"):
        reader, sort = _read_shards, "an index of shards"
    elif name.endswith(".npz"):
        reader, sort = _read_npz, "an .npz file"
    try:
        tensors, metadata = reader(Path(path))
    except _MALFORMED as cause:
        raise Error(Status.INVALID, f"{path} is not sound as {sort}: {_detail(cause)}") from None
    bundle = Bundle(tensors)
    bundle.metadata = metadata
    return bundle
