"""Bundles and functions as safetensors files, with NumPy alone and no daemon.

bundles.save("weights.safetensors", {"fc.weight": w})
bundles.save_function("score.safetensors", "relu(x @ w)", ["x"], {"w": w})
"""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ._errors import Error, Status
from ._values import NAMES, dtype_number, numpy_dtype, plain

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from numpy.typing import ArrayLike, NDArray

    Arrays = dict[str, NDArray[Any]]

LENGTH_BYTES = 8
_METADATA = "__metadata__"
_MAX_HEADER_BYTES = 100_000_000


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


def encode(
    arrays: Mapping[str, ArrayLike], metadata: Mapping[str, str] | None = None
) -> list[NDArray[np.uint8]]:
    """The parts of a safetensors file, as bytes: its header, and then each array."""
    header: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    parts, offset = [], 0
    for key, values in arrays.items():
        if not isinstance(key, str) or key == _METADATA:
            raise Error(Status.INVALID, f"a key is any str but {_METADATA!r}, not {key!r}")
        array = plain(values)
        header[key] = {
            "dtype": NAMES[dtype_number(array.dtype)].upper(),
            "shape": array.shape,
            "data_offsets": (offset, offset + array.nbytes),
        }
        parts.append(array.reshape(-1).view(np.uint8))
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [np.frombuffer(len(text).to_bytes(LENGTH_BYTES, "little") + text, np.uint8), *parts]


def save(
    path: str | os.PathLike[str],
    arrays: Mapping[str, ArrayLike],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes a safetensors file. A failure leaves an earlier file as it was."""
    parts = encode(arrays, metadata)
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("xb") as file:
            for part in parts:
                file.write(part.data)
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
