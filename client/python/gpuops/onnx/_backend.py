"""ONNX's interface for runtimes, on a temporary function in the daemon."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from .._connection import connect
from .._errors import Error, Status
from ._model import input_names, load, translate
from ._values import UnsupportedError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from .._connection import Connection
    from ._values import Array


def _remove(connection: Connection, name: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(Error):
            connection.remove(name)


class PreparedModel(base.BackendRep):
    """The function lasts until `close`, or as long as this object.

    An input that must be a constant, such as the axes of a reduction, is taken from each run, and
    the model is converted again whenever it changes.
    """

    def __init__(
        self, model: onnx.ModelProto, connection: Connection, dtype: DTypeLike | None
    ) -> None:
        self._model, self._connection, self._dtype = model, connection, dtype
        self._inputs = input_names(model)
        self._name = f"onnx-{os.urandom(8).hex()}"
        self._fixed: dict[str, Array | None] = {}
        self._finalizer = weakref.finalize(self, _remove, connection, self._name, os.getpid())
        try:
            self._define({})
        except UnsupportedError as error:
            if not error.inputs:
                raise
            self._fixed = dict.fromkeys(error.inputs)

    def _define(self, fixed: dict[str, Array]) -> None:
        made = translate(self._model, self._dtype, fixed)
        self._connection.define(
            self._name, made.expression, made.parameters, made.arrays, made.results, temporary=True
        )
        self._function = self._connection.function(self._name)
        self._fixed = dict(fixed)

    def _specialise(self, inputs: Mapping[str, Any]) -> None:
        names = set(self._fixed)
        if all(np.array_equal(inputs[name], self._fixed[name]) for name in names):  # type: ignore[arg-type]
            return
        while True:
            try:
                return self._define({name: np.array(inputs[name]) for name in names})
            except UnsupportedError as error:
                if not error.inputs:
                    raise
                names |= error.inputs

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes an array, a list of them or a dict. `kwargs` are options of `Connection.eval`."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, (list, tuple)) else [inputs]
            inputs = (
                dict(zip(self._inputs, listed, strict=False))
                if len(listed) == len(self._inputs)
                else {}
            )
        if set(inputs) != set(self._inputs):
            raise Error(Status.INVALID, f"the model takes the inputs {self._inputs}")
        self._specialise(inputs)
        arguments = [inputs[name] for name in self._inputs if name not in self._fixed]
        results = self._function(*arguments, **kwargs)
        outputs = base.namedtupledict("Outputs", [info.name for info in self._model.graph.output])
        return outputs(*(results if isinstance(results, tuple) else [results]))

    def close(self) -> None:
        self._finalizer()


class Backend(base.Backend):
    """Runs on the daemon's device, whichever is asked for."""

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto | str | os.PathLike[str],
        device: str = "CPU",
        **kwargs: Any,
    ) -> PreparedModel:
        """The keywords `connection` and `dtype` replace `connect()` and the model's f32."""
        connection = kwargs.get("connection") or connect()
        return PreparedModel(load(model), connection, kwargs.get("dtype"))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], "node", infos, outputs),
            opset_imports=[helper.make_opsetid(node.domain, version)],
        )
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] in ("CPU", "CUDA")
