"""Use the GPU that gpuopsd owns from NumPy, with no CUDA in this process.

gpu = gpuops.connect()
doubled = gpu.eval("a * 2", a=numpy.arange(100))
"""

from ._arrays import Bundle, DeviceArray, Named, Snapshot
from ._collections import Collection
from ._connection import Connection, connect
from ._core import RELEASE as __version__
from ._errors import CompilerWarning, Error, Status
from ._functions import Function
from ._kernels import In, Kernel, Launch, Module, Out
from ._programs import Job, Program
from ._sequences import Sequence


def __getattr__(name: str) -> object:
    """The layers are imported when they are first used, as each needs other packages."""
    if name not in ("aio", "dask", "numpy", "onnx"):
        raise AttributeError(f"module 'gpuops' has no attribute {name!r}")
    return __import__(f"gpuops.{name}", fromlist=[name])


__all__ = [
    "Bundle",
    "Collection",
    "CompilerWarning",
    "Connection",
    "DeviceArray",
    "Error",
    "Function",
    "In",
    "Job",
    "Kernel",
    "Launch",
    "Module",
    "Named",
    "Out",
    "Program",
    "Sequence",
    "Snapshot",
    "Status",
    "__version__",
    "connect",
]
