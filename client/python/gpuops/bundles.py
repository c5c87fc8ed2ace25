"""Bundles and functions as safetensors files, with NumPy alone and no daemon.

bundles.save("weights.safetensors", {"fc.weight": w})
bundles.save_function("score.safetensors", "relu(x @ w)", ["x"], {"w": w})
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ._errors import Error, Status
from ._values import NAMES, dtype_number, plain

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from numpy.typing import ArrayLike, NDArray

LENGTH_BYTES = 8
METADATA = "__metadata__"


def quote(text: str) -> str:
    """The text as a string of the expression language."""
    escaped = (f"\\x{ord(c):02x}" if c < " " or c in '"\\\x7f' else c for c in text)
    return f'"{"".join(escaped)}"'


def function_metadata(
    expression: str, parameters: Sequence[str], results: Sequence[str] | None = None
) -> dict[str, str]:
    """What makes a bundle a function. With no `results`, they have no names."""
    for names in (parameters, results or ()):
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise Error(Status.INVALID, f"parameters and results are lists of str, not {names!r}")
    metadata = {
        "gpuops.format": "1",
        "gpuops.expression": expression,
        "gpuops.parameters": json.dumps(list(parameters)),
    }
    if results is not None:
        metadata["gpuops.results"] = json.dumps(list(results))
    return metadata


class Tensor(NamedTuple):
    """An array as a safetensors file has it."""

    dtype: str
    shape: Sequence[int]
    data: NDArray[np.uint8]


def tensors_of(arrays: Mapping[str, ArrayLike | Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key, values in arrays.items():
        if not isinstance(key, str) or key == METADATA:
            raise Error(Status.INVALID, f"a key is any str but {METADATA!r}, not {key!r}")
        if isinstance(values, Tensor):
            tensors[key] = values
            continue
        try:
            array = plain(values)
            dtype = NAMES[dtype_number(array.dtype)].upper()
        except Error as error:
            raise Error(error.status, f"the array {key!r}: {error}") from None
        tensors[key] = Tensor(dtype, array.shape, array.reshape(-1).view(np.uint8))
    return tensors


def header_of(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> bytes:
    """The start of a safetensors file, which the tensors' data follows in this order."""
    header: dict[str, object] = {METADATA: dict(metadata)} if metadata else {}
    offset = 0
    for key, (dtype, shape, data) in tensors.items():
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, offset + data.size)}
        offset += data.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def save(
    path: str | os.PathLike[str],
    arrays: Mapping[str, ArrayLike],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes a safetensors file. An earlier one passes on its owner and mode, or stays whole."""
    tensors = tensors_of(arrays)
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("xb") as file:
            if target.exists():
                old = target.stat()
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), old.st_mode & 0o777)
            file.write(header_of(tensors, metadata))
            for tensor in tensors.values():
                file.write(tensor.data.data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def save_function(
    path: str | os.PathLike[str],
    expression: str,
    parameters: Sequence[str],
    arrays: Mapping[str, ArrayLike] | None = None,
    results: Sequence[str] | None = None,
) -> None:
    """Writes a function's file. The daemon checks the text when the file is loaded."""
    save(path, arrays or {}, function_metadata(expression, parameters, results))
