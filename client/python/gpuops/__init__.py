"""Use the GPU that gpuopsd owns from NumPy, with no CUDA in this process.

gpu = gpuops.connect()
doubled = gpu.eval("a * 2", a=numpy.arange(100))
"""

import sys as _sys
import types as _types
import typing as _typing

from . import _errors
from ._arrays import Bundle, DeviceArray, Named, Snapshot
from ._connection import Connection, connect
from ._core import RELEASE as __version__
from ._errors import CompilerWarning, Error

if _typing.TYPE_CHECKING:
    from ._collections import Collection
    from ._errors import Status
    from ._functions import Function
    from ._kernels import In, Kernel, Launch, Module, Out
    from ._programs import Job, Program
    from ._sequences import Sequence

# A first result needs none of these modules. `gpuops._kernels` and `from . import _kernels` go
# through `_load`, which `from ._kernels import Kernel` does not.
_LAZY = {
    "Collection": "_collections",
    "Function": "_functions",
    "Job": "_programs",
    "Program": "_programs",
    "Sequence": "_sequences",
    **dict.fromkeys(("In", "Kernel", "Launch", "Module", "Out"), "_kernels"),
}


def _load(name: str) -> _types.ModuleType:
    """Unlike `import`, this holds no lock and publishes the module only once it is whole. So a
    signal handler or a forked child that needs it meanwhile loads it too, and one copy is kept."""
    if name not in _sys.modules:
        for finder in _sys.meta_path:
            spec = finder.find_spec(name, __path__) if hasattr(finder, "find_spec") else None
            if spec and spec.loader:
                module = _types.ModuleType(name)  # importlib.util would be one more import.
                module.__spec__, module.__loader__ = spec, spec.loader
                module.__package__, module.__file__ = spec.parent, spec.origin
                spec.loader.exec_module(module)
                _sys.modules.setdefault(name, module)
                break
    return __import__(name, fromlist=["*"])


def __getattr__(name: str) -> object:
    if name in ("aio", "dask", "numpy", "onnx"):  # Each needs other packages.
        return __import__(f"gpuops.{name}", fromlist=[name])
    if name == "Status":
        globals()[name] = _errors.status_enum()
    elif name in _LAZY:
        globals()[name] = getattr(_load(f"gpuops.{_LAZY[name]}"), name)
    elif name in _LAZY.values():
        globals()[name] = _load(f"gpuops.{name}")
    else:
        raise AttributeError(f"module 'gpuops' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return list({*globals(), *__all__})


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
