"""The tensors of a graph that hold one number, however the exporter arrived at it."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import MutableMapping
from dataclasses import dataclass, replace

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ..floats import TYPES, FloatType
from . import graphs, operators
from .loading import Model

_MOST_PLACES = 1 << 16


@dataclass(frozen=True)
class Constant:
    value: float
    ftype: FloatType | None
    shape: tuple[int, ...] = ()


Constants = MutableMapping[str, Constant]


def constants_of(model: Model, graph: GraphProto, outer: Constants) -> Constants:
    hidden = graphs.given(graph)
    found: Constants = ChainMap({}, {k: v for k, v in outer.items() if k not in hidden})
    for tensor in graph.initializer:
        if constant := _of_tensor(model, tensor):
            found[tensor.name] = constant
    for node in graph.node:
        if constant := _of_node(model, node, found):
            found[node.output[0]] = constant
    return found


def _of_tensor(model: Model, tensor: TensorProto) -> Constant | None:
    if not 0 < math.prod(tensor.dims) <= _MOST_PLACES or tensor.data_type == TensorProto.STRING:
        return None
    array = model.array(tensor)
    values = array.real.astype(np.float64).ravel()
    if (values != values[0]).any():
        return None
    return Constant(float(values[0]), TYPES.get(array.dtype.name), array.shape)


def _of_node(model: Model, node: NodeProto, known: Constants) -> Constant | None:
    if not graphs.is_standard(node) or graphs.subgraphs(node):
        return None
    own, first = graphs.attributes(node), known.get("".join(node.input[:1]))
    if node.op_type == "Constant":
        if "value" in own:
            return _of_tensor(model, own["value"])
        number = own.get("value_float", own.get("value_int"))
        return (
            None
            if number is None
            else Constant(number, TYPES["float32"] if "value_float" in own else None)
        )
    if first is None:
        return None
    if node.op_type == "Cast":
        ftype = TYPES.get(helper.tensor_dtype_to_np_dtype(own["to"]).name)
        return Constant(float(ftype.round(first.value)), ftype, first.shape) if ftype else None
    if node.op_type == "CastLike":
        return replace(first, ftype=first.ftype or TYPES["float64"])
    if node.op_type in ("Unsqueeze", "Squeeze", "Reshape") and first.shape in ((), (1,)):
        return replace(first, shape=())  # How many axes of 1 it has matters only to a scalar x.
    function = operators.function_of(node)
    if not (function and first.ftype and all(name in known for name in node.input)):
        return None
    parts = [known[name] for name in node.input]
    with np.errstate(all="ignore"):
        value = float(operators.applied(node, *(np.float64(part.value) for part in parts)))
    shape = np.broadcast_shapes(*(part.shape for part in parts))
    return Constant(float(first.ftype.round(value)), first.ftype, shape)
