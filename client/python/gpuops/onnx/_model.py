"""Converts a model: goes through its nodes in order, and applies a rule to each."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import numpy_helper

from .._errors import Error, Status
from .._values import dtype_number, numpy_dtype
from ..bundles import quote, save_function

# Importing these registers their rules.
from . import _arithmetic, _indexing, _layers, _reductions, _scikit, _shapes, _windows  # noqa: F401
from ._folding import fold
from ._node import NARROW_LIMITS, RULES, Node, read_type, type_of
from ._patterns import recognise
from ._values import Text, UnsupportedError, Value, dtype_name, tuple_text

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from numpy.typing import DTypeLike

    from ._values import Array

# An operator that a later opset changes is refused, since its rule may no longer be right.
OPSETS = {"": range(11, 30), "ai.onnx.ml": range(1, 6)}
MAX_NESTING = 64
MALFORMED = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    DecodeError,
    ArithmeticError,
    LookupError,
    TypeError,
    ValueError,
)


@dataclass
class Function:
    expression: str
    parameters: list[str]
    arrays: dict[str, Array]
    results: list[str]


@dataclass
class Scope:
    values: dict[str, Value | None]  # None where it depends on something unsupported
    opsets: dict[str, int]
    attributes: dict[str, onnx.AttributeProto]  # of the call, inside a function
    depth: int = 0


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _bound(proto: onnx.NodeProto, scope: Scope) -> onnx.NodeProto:
    """A node of a function's body, with the call's attributes, and without inputs that it omits."""
    inputs = [name if name in scope.values else "" for name in proto.input]
    bound = onnx.NodeProto(
        op_type=proto.op_type,
        domain=proto.domain,
        overload=proto.overload,
        input=inputs,
        output=proto.output,
    )
    for attribute in proto.attribute:
        name = attribute.ref_attr_name
        if found := scope.attributes.get(name) if name else attribute:
            bound.attribute.append(found)
            bound.attribute[-1].name = attribute.name
    return bound


class Converter:
    def __init__(self, model: onnx.ModelProto, narrow_dtype: np.dtype[Any] | None) -> None:
        self.text, self.narrow_dtype = Text(), narrow_dtype
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.refusals: dict[str, frozenset[str]] = {}  # with UnsupportedError.inputs

    def add_input(self, info: onnx.ValueInfoProto) -> Value | None:
        try:
            dtype, shape = read_type(info.type.tensor_type)
            if shape is None:
                raise UnsupportedError("a tensor with no number of axes")
            lengths, name = tuple_text(-1 if n is None else n for n in shape), quote(info.name)
            checked = f"expect(parameters[{name}], {lengths}, {dtype_name(dtype)}, {name})"
        except UnsupportedError as refusal:
            self.refusals[f"the input '{info.name}' ({refusal})"] = frozenset()
            return None
        return Value(self.text.let(checked), dtype, shape, inputs=frozenset([info.name]))

    def run_graph(self, graph: onnx.GraphProto, scope: Scope) -> list[Value | None]:
        if graph.sparse_initializer:
            raise UnsupportedError("sparse tensors")
        for tensor in graph.initializer:
            try:
                value = self.text.constant(numpy_helper.to_array(tensor), tensor.name)
            except UnsupportedError as refusal:
                self.refusals[str(refusal)], value = frozenset(), None
            scope.values[tensor.name] = value
        return self.run_nodes(graph.node, scope, [info.name for info in graph.output])

    def run_nodes(
        self, nodes: Iterable[onnx.NodeProto], scope: Scope, outputs: Iterable[str]
    ) -> list[Value | None]:
        if scope.depth > MAX_NESTING:
            raise UnsupportedError(f"functions and branches that nest over {MAX_NESTING} deep")
        for proto in nodes:
            label = f"{proto.domain}.{proto.op_type}".removeprefix(".")
            results: Sequence[Value | None] = []
            try:
                results = self.run_node(_bound(proto, scope) if scope.depth else proto, scope)
            except UnsupportedError as refusal:
                reason = f"{label} with {refusal}" if str(refusal) else label
                self.refusals[reason] = refusal.inputs
            except Error:
                raise
            except MALFORMED as error:
                message = f"the {label} node '{proto.name}' is not valid: {error}"
                raise Error(Status.INVALID, message) from error
            for i, name in enumerate(proto.output):
                scope.values[name] = results[i] if i < len(results) else None
        return [scope.values.get(name) for name in outputs]

    def run_node(self, proto: onnx.NodeProto, scope: Scope) -> Sequence[Value | None]:
        names = proto.input
        given = [scope.values[name] if name else None for name in names]
        is_blocked = any(name and not value for name, value in zip(names, given, strict=True))
        if function := self.functions.get((proto.domain, proto.op_type, proto.overload)):
            return self.call(function, proto, function.attribute_proto, scope)
        domain = _domain(proto.domain)
        opset = scope.opsets.get(domain, 0)
        if domain not in OPSETS or not onnx.defs.has(proto.op_type, opset, domain):
            raise UnsupportedError("")
        schema = onnx.defs.get_schema(proto.op_type, opset, domain)
        has_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        if proto.op_type not in (*RULES, "If") and not has_function:
            raise UnsupportedError("")
        if schema.since_version > OPSETS[domain][-1]:
            raise UnsupportedError(f"the meaning that it has since opset {schema.since_version}")
        if opset < OPSETS[domain][0] and not _is_unchanged(schema):
            raise UnsupportedError(f"opset {opset}, which is older than {OPSETS[domain][0]}")
        if is_blocked:
            return []
        node = Node(proto, schema, given, self.text, self.narrow_dtype)
        if node.operator == "If":
            branch = node.get("then_branch" if node.constant(0).item() else "else_branch")
            inner = Scope(dict(scope.values), scope.opsets, scope.attributes, scope.depth + 1)
            return self.run_graph(branch, inner)
        # Some, such as LessOrEqual before opset 16, get their types only from their function.
        outputs = None
        if node.operator in RULES and (
            schema.has_type_and_shape_inference_function or not has_function
        ):
            outputs = fold(node) or recognise(node) or RULES[node.operator](node)
        if outputs is None:
            defaults = [each.default_value for each in schema.attributes.values()]
            return self.call(_definition(node), proto, defaults, scope)
        outputs = [outputs] if isinstance(outputs, (str, Value)) else outputs
        if len(outputs) < node.output_count:
            raise UnsupportedError(f"the output '{schema.outputs[len(outputs)].name}'")
        return [
            output if isinstance(output, Value) else node.finish(i, output) if name else None
            for i, (name, output) in enumerate(zip(proto.output, outputs, strict=False))
        ]

    def call(
        self,
        function: onnx.FunctionProto,
        proto: onnx.NodeProto,
        defaults: Iterable[onnx.AttributeProto],
        scope: Scope,
    ) -> list[Value | None]:
        pairs = zip(function.input, proto.input, strict=False)
        inner = Scope(
            {formal: scope.values[actual] for formal, actual in pairs if actual},
            scope.opsets | _opsets(function.opset_import),
            {each.name: each for each in (*defaults, *proto.attribute) if each.type},
            scope.depth + 1,
        )
        return self.run_nodes(function.node, inner, function.output)

    def check_refusals(self) -> None:
        if not self.refusals:
            return
        message = f"the model has what gpuops does not support: {'; '.join(self.refusals)}"
        inputs = self.refusals.values()
        raise UnsupportedError(message, frozenset().union(*inputs) if all(inputs) else frozenset())


def _is_unchanged(schema: onnx.defs.OpSchema) -> bool:
    """scikit-learn's exporter states the oldest opset in which its operators are as in OPSETS."""
    oldest = onnx.defs.get_schema(schema.name, OPSETS[schema.domain][0], schema.domain)
    return oldest.since_version == schema.since_version


def _definition(node: Node) -> onnx.FunctionProto:
    """The function by which ONNX defines the operator."""
    schema: Any = node.schema
    if schema.has_function:
        body = schema.function_body.SerializeToString()
    else:
        types = [type_of(value).SerializeToString() for value in node.given]
        version = max(schema.context_dependent_function_opset_versions)
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.proto.SerializeToString(), types
        )
    if not body:
        raise UnsupportedError("these attributes and types")
    function = onnx.FunctionProto()
    function.ParseFromString(body)
    return function


def input_names(model: onnx.ModelProto) -> list[str]:
    """An input that has an initializer is a weight."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [info.name for info in model.graph.input if info.name not in weights]


def translate(
    model: onnx.ModelProto, dtype: DTypeLike | None = None, fixed: Mapping[str, Array] | None = None
) -> Function:
    """The inputs in `fixed` become constants."""
    narrow_dtype = None if dtype is None else numpy_dtype(dtype_number(dtype))
    if narrow_dtype is not None and dtype_name(narrow_dtype) not in NARROW_LIMITS:
        raise Error(Status.INVALID, f"dtype must be {' or '.join(NARROW_LIMITS)}, not {dtype}")
    scope = Scope({}, _opsets(model.opset_import), {})
    if not model.graph.output:
        raise Error(Status.INVALID, "the model has no outputs")
    converter, fixed = Converter(model, narrow_dtype), fixed or {}
    parameters = [name for name in input_names(model) if name not in fixed]
    for info in model.graph.input:
        if info.name in fixed:
            scope.values[info.name] = converter.text.constant(fixed[info.name], info.name)
        elif info.name in parameters:
            scope.values[info.name] = converter.add_input(info)
    values = converter.run_graph(model.graph, scope)
    converter.check_refusals()
    results = []
    for info, value in zip(model.graph.output, values, strict=True):
        if value is None:
            raise Error(Status.INVALID, f"no node gives the output '{info.name}'")
        results.append(f"f32({value})" if value.is_narrow else value.name)
    expression, arrays = converter.text.finish(", ".join(results))
    return Function(expression, parameters, arrays, [info.name for info in model.graph.output])


def load(model: onnx.ModelProto | str | os.PathLike[str]) -> onnx.ModelProto:
    """onnx reads external data, and refuses any that lies outside the model's folder."""
    if isinstance(model, onnx.ModelProto):
        if any(tensor.data_location == tensor.EXTERNAL for tensor in model.graph.initializer):
            raise Error(Status.INVALID, "the model's external data is not loaded; pass its path")
        return model
    try:
        return onnx.load(model, format="protobuf")
    except MALFORMED as error:
        raise Error(Status.INVALID, f"{model} is no valid ONNX model: {error}") from error


def convert(
    model: onnx.ModelProto | str | os.PathLike[str],
    path: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
) -> None:
    """Writes the model as a function's file, with its inputs as parameters.

    With `dtype`, f32 weights and the arithmetic between them narrow to it. Inputs and outputs keep
    their dtypes. UnsupportedError names all that the model has and gpuops lacks.
    """
    if not isinstance(model, onnx.ModelProto) and os.path.realpath(model) == os.path.realpath(path):
        raise Error(Status.INVALID, f"the function would overwrite the model, {path}")
    function = translate(load(model), dtype)
    save_function(path, function.expression, function.parameters, function.arrays, function.results)
