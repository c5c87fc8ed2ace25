"""Turns ONNX models into functions that the daemon serves. It needs the extra gpuops[onnx].

gpuops.onnx.convert("model.onnx", "model.safetensors", dtype="f16")
"""

from ._backend import Backend, PreparedModel
from ._model import convert
from ._values import UnsupportedError

__all__ = ["Backend", "PreparedModel", "UnsupportedError", "convert"]
