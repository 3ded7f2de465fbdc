"""Each activation as an ONNX model. Built in the grading process, so workers need no `onnx`."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from parity.backend import Call, Unsupported
from parity.core.format import FORMATS

from .dnnl import require_float32_params

# Tried in turn. Later opsets add operators and types, but some kernels exist only for the first.
OPSETS = (17, 20, 22, 24, 28)
IR_VERSION = 9
_CONTRIB = "com.microsoft"
ELEMENT_TYPES = {
    "float16": onnx.TensorProto.FLOAT16,
    "bfloat16": onnx.TensorProto.BFLOAT16,
    "float32": onnx.TensorProto.FLOAT,
    "float64": onnx.TensorProto.DOUBLE,
}


class Graph:
    """Collects nodes: `g("Mul", "x", 0.5)` adds one, and returns the name of its output."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self.nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def __call__(self, op: str, *inputs: str | float, **attributes: Any) -> str:
        names = [name if isinstance(name, str) else self._constant(name) for name in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attributes))
        return f"t{len(self.nodes) - 1}"

    def model(self, opset: int, rank: int) -> bytes:
        x, y = (
            helper.make_tensor_value_info(name, ELEMENT_TYPES[self._dtype], list("abcd"[:rank]))
            for name in ("x", self.nodes[-1].output[0])
        )
        graph = helper.make_graph(self.nodes, "activation", [x], [y], self._constants)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid(_CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return bytes(model.SerializeToString())

    def _constant(self, value: float) -> str:
        fmt = FORMATS[self._dtype]
        rounded = fmt.round(value)
        if np.isinf(rounded) or (value and not rounded):
            raise Unsupported(f"a {self._dtype} constant cannot hold {value:g}")
        name = f"c{len(self._constants)}"
        bits = fmt.pack(rounded).tobytes()
        self._constants.append(helper.make_tensor(name, ELEMENT_TYPES[self._dtype], [], bits, True))
        return name


def _softplus(g: Graph, beta: float) -> str:
    if beta == 1:
        return g("Softplus", "x")
    return g("Div", g("Softplus", g("Mul", "x", beta)), beta)


def _gelu(g: Graph) -> str:
    gate = g("Add", g("Erf", g("Div", "x", math.sqrt(2))), 1)
    return g("Mul", g("Mul", "x", gate), 0.5)


def _gelu_tanh(g: Graph) -> str:
    cubic = g("Add", "x", g("Mul", g("Mul", g("Mul", "x", "x"), "x"), 0.044715))
    gate = g("Add", g("Tanh", g("Mul", cubic, math.sqrt(2 / math.pi))), 1)
    return g("Mul", g("Mul", "x", gate), 0.5)


def _squared_relu(g: Graph) -> str:
    positive = g("Relu", "x")
    return g("Mul", positive, positive)


# For each activation, the graphs to try: its operator, then what exporters write without one.
GRAPHS: dict[str, list[Callable[..., str]]] = {
    "relu": [lambda g: g("Relu", "x")],
    "relu6": [lambda g: g("Clip", "x", 0, 6)],
    "leaky_relu": [lambda g, negative_slope: g("LeakyRelu", "x", alpha=negative_slope)],
    "prelu": [lambda g, weight: g("PRelu", "x", weight)],
    "thresholded_relu": [lambda g, threshold: g("ThresholdedRelu", "x", alpha=threshold)],
    "squared_relu": [_squared_relu],
    "hardsigmoid": [lambda g, alpha, beta: g("HardSigmoid", "x", alpha=alpha, beta=beta)],
    "hardtanh": [lambda g, min_val, max_val: g("Clip", "x", min_val, max_val)],
    "softshrink": [lambda g, lambd: g("Shrink", "x", lambd=lambd, bias=lambd)],
    "hardshrink": [lambda g, lambd: g("Shrink", "x", lambd=lambd, bias=0.0)],
    "elu": [lambda g, alpha: g("Elu", "x", alpha=alpha)],
    "celu": [lambda g, alpha: g("Celu", "x", alpha=alpha)],
    "selu": [lambda g: g("Selu", "x")],
    "softplus": [_softplus],
    "softrelu": [lambda g: g("Softplus", "x")],
    "logsigmoid": [lambda g: g("Log", g("Sigmoid", "x"))],
    "squareplus": [
        lambda g, b: g("Div", g("Add", "x", g("Sqrt", g("Add", g("Mul", "x", "x"), b))), 2)
    ],
    "exp": [lambda g: g("Exp", "x")],
    "sigmoid": [lambda g: g("Sigmoid", "x")],
    "tanh": [lambda g: g("Tanh", "x")],
    "softsign": [lambda g: g("Softsign", "x")],
    "tanhshrink": [lambda g: g("Sub", "x", g("Tanh", "x"))],
    "silu": [lambda g: g("Swish", "x"), lambda g: g("Mul", "x", g("Sigmoid", "x"))],
    "hardswish": [lambda g: g("HardSwish", "x")],
    "mish": [lambda g: g("Mish", "x")],
    "gelu": [lambda g: g("Gelu", "x"), lambda g: g("Gelu", "x", domain=_CONTRIB), _gelu],
    "gelu_tanh": [
        lambda g: g("Gelu", "x", approximate="tanh"),
        lambda g: g("FastGelu", "x", domain=_CONTRIB),
        _gelu_tanh,
    ],
    "quick_gelu": [lambda g, alpha: g("Mul", "x", g("Sigmoid", g("Mul", "x", alpha)))],
}


def candidates(call: Call) -> list[dict[str, Any]]:
    """The models that could serve `call`, best first and each for ranks 0 to 4, as JSON."""
    if call.graph:
        return [_as_written(call.graph)]
    if call.activation not in GRAPHS:
        raise Unsupported("there is no ONNX graph for it")
    found = []
    for build in GRAPHS[call.activation]:
        graph = Graph(call.dtype)
        build(graph, **call.params)
        if any(node.attribute for node in graph.nodes):
            require_float32_params(call)
        operators = _operators(graph.nodes)
        for opset in OPSETS:
            models = [base64.b64encode(graph.model(opset, rank)).decode() for rank in range(5)]
            found.append({"models": models, "opset": opset, "operators": operators})
    return found


def _as_written(graph: str) -> dict[str, Any]:
    """A model's own nodes, for vectors. Another spelling would hide the faults of this one."""
    model = onnx.ModelProto.FromString(base64.b64decode(graph))
    model.graph.input[0].type.tensor_type.shape.dim.add().dim_param = "a"
    return {
        "models": [None, base64.b64encode(model.SerializeToString()).decode()],
        "opset": next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")),
        "operators": _operators(model.graph.node),
        "own": True,
    }


def _operators(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [".".join(filter(None, (node.domain, node.op_type))) for node in nodes]
