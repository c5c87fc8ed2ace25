"""One operator with its inputs, as a rule sees it; and the table of rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ._lengths import Length
from ._values import UnsupportedError, Value, dtype_name

if TYPE_CHECKING:
    from ._lengths import Integer, Shape
    from ._values import Array, Text

# A rule gives each output as text or as a finished value. None leaves the operator to the function
# by which ONNX defines it.
Outputs: TypeAlias = str | Value | Sequence[str | Value] | None
Rule: TypeAlias = Callable[["Node"], Outputs]
RULES: dict[str, Rule] = {}

# Where one of these has a constant input, that is a weight.
WEIGHTED = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Gather", "Einsum"}
# A tensor of up to so many elements may be a shape, so its values are followed at conversion.
MAX_SHAPE_DATA = 64
# The dtypes that f32 can narrow to, and the largest finite value of each.
NARROW_LIMITS = {"f16": (2 - 2**-10) * 2**15, "bf16": (2 - 2**-7) * 2**127}


def rule(*operators: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def read_type(tensor: onnx.TypeProto.Tensor) -> tuple[np.dtype[Any], Shape | None]:
    if not tensor.elem_type:
        raise UnsupportedError("sequences, maps and optional values")
    lengths = (n.dim_value if n.HasField("dim_value") else -1 for n in tensor.shape.dim)
    shape = tuple(None if n < 0 else n for n in lengths)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return dtype, shape if tensor.HasField("shape") else None


class Node:
    def __init__(
        self,
        proto: onnx.NodeProto,
        schema: onnx.defs.OpSchema,
        given: list[Value | None],
        text: Text,
        narrow_dtype: np.dtype[Any] | None,
    ) -> None:
        self.proto, self.schema, self.given, self.text = proto, schema, given, text
        self.operator, self.version = proto.op_type, schema.since_version
        self.output_count = max((i + 1 for i, name in enumerate(proto.output) if name), default=0)
        self.shape: Shape | None = None  # of the outputs, where a rule knows better than ONNX
        floats = [value for value in given if value and value.dtype == np.float32]
        has_weight = self.operator in WEIGHTED and any(v.constant is not None for v in floats)
        self._narrow_dtype = (
            narrow_dtype if has_weight or any(value.is_narrow for value in floats) else None
        )

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or else ONNX's default for it."""
        found = [attribute for attribute in self.proto.attribute if attribute.name == name]
        if name in self.schema.attributes and self.schema.attributes[name].default_value.type:
            found.append(self.schema.attributes[name].default_value)
        value = helper.get_attribute_value(found[0]) if found else default
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, *supported: str) -> str:
        chosen: str = self.get(name)
        if chosen not in supported:
            raise UnsupportedError(f"{name} {chosen}")
        return chosen

    def has(self, index: int) -> bool:
        return index < len(self.given) and self.given[index] is not None

    def original(self, index: int) -> Value:
        """An input as it was given. `node[index]` is that input, narrowed."""
        value = self.given[index]
        if value is None:
            raise ValueError(f"input {index} is missing")
        return value

    def __getitem__(self, index: int) -> Value:
        return self.narrowed(self.original(index))

    def optional(self, index: int, default: object = None) -> object:
        return self[index] if self.has(index) else default

    @property
    def inputs(self) -> list[Value]:
        return [self[i] for i in range(len(self.given))]

    def axis(self, default: int | None = None) -> int:
        axis: int = self.get("axis", default)
        return axis + self.original(0).rank if axis < 0 else axis

    def narrowed(self, value: Value) -> Value:
        """The value in the dtype that this node computes in. What is finite in a mask stays so."""
        dtype = self._narrow_dtype
        if dtype is None or value.dtype != np.float32 or value.is_narrow:
            return value
        limit, array = NARROW_LIMITS[dtype_name(dtype)], value.constant
        if array is not None:
            kept = np.where(np.isinf(array), array, array.clip(-limit, limit))
            if self.operator in WEIGHTED and not np.array_equal(kept, array, equal_nan=True):
                raise UnsupportedError(f"weights that are too large for {dtype_name(dtype)}")
            name = self.text.constant(kept.astype(dtype), self.text.key(value)).name
        elif self.operator in WEIGHTED:
            name = self.text.let(f"{dtype_name(dtype)}({value})")
        else:
            finite = f"where(isinf({value}), {value}, clip({value}, {-limit}, {limit}))"
            name = self.text.let(f"{dtype_name(dtype)}({finite})")
        return replace(value, name=name, is_narrow=True)

    def weight(self, array: Array, key: str = "") -> Value:
        return self.narrowed(self.text.constant(array, key))

    def constant(self, index: int) -> Array:
        value = self.original(index)
        if value.constant is None:
            name = self.schema.inputs[index].name
            raise UnsupportedError(f"'{name}' that is not a constant", value.inputs)
        return value.constant

    def numbers(self, index: int, attribute: str = "") -> list[Any] | None:
        """A constant input, which older versions of the operator had as an attribute."""
        numbers: list[Any] | None = self.get(attribute)
        return self.constant(index).ravel().tolist() if self.has(index) else numbers

    def integers(self, index: int) -> list[Integer]:
        """An input's elements. Where they depend on data, the daemon first has to fetch them."""
        value = self.original(index)
        if value.known is not None:
            return [n if isinstance(n, Length) else int(n) for n in value.known.flat]
        count = value.shape[0] if value.rank else 1
        if count is None or count > MAX_SHAPE_DATA:
            raise UnsupportedError("an output whose number of axes depends on the data")
        return [Length(f"i64(ravel({value})[{i}])") for i in range(count)]

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto]:
        given = {name: v for name, v in zip(self.proto.input, self.given, strict=True) if v}
        data = {
            name: numpy_helper.from_array(value.constant)
            for name, value in given.items()
            if value.constant is not None and value.constant.size <= MAX_SHAPE_DATA
        }
        types = {name: type_of(value) for name, value in given.items()}
        opset = [helper.make_opsetid(self.schema.domain, self.version)]
        return onnx.shape_inference.infer_node_outputs(
            self.schema, self.proto, types, data, opset_imports=opset
        )

    def output_type(self, index: int = 0) -> tuple[np.dtype[Any], Shape | None]:
        return read_type(self._types.get(self.proto.output[index], onnx.TypeProto()).tensor_type)

    def output(self, expression: str, dtype: np.dtype[Any], shape: Shape) -> Value:
        """The expression as a value, converted wherever NumPy's rules may give another dtype."""
        narrow = self._narrow_dtype if dtype == np.float32 else None
        name = dtype_name(dtype if narrow is None else narrow)
        dtypes = {value.dtype for value in self.given if value}
        if dtypes != {dtype} or dtype.kind in "biu":
            expression = f"astype({expression}, {name})"
        inputs = frozenset[str]().union(*(value.inputs for value in self.given if value))
        return Value(
            self.text.let(expression), dtype, shape, None, narrow is not None, self, inputs
        )

    def finish(self, index: int, expression: str) -> Value:
        dtype, inferred = self.output_type(index)
        shape = inferred if self.shape is None else self.shape
        if shape is None:
            raise UnsupportedError("an output whose number of axes depends on the data")
        return self.output(expression, dtype, shape)
