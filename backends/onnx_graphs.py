"""Each op as an ONNX model. Built in the grading process, so workers need no `onnx`."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from parity.backend import Call, Unsupported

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

    def __init__(self, call: Call, ranks: dict[str, int]) -> None:
        self.call, self.ranks = call, ranks
        self.nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def __call__(self, op: str, *inputs: str | float, outputs: int = 1, **attributes: Any) -> str:
        names = [name if isinstance(name, str) else self._constant(name) for name in inputs]
        made = [f"t{len(self.nodes)}{letter}" for letter in ("", "h", "c")[:outputs]]
        self.nodes.append(helper.make_node(op, names, made, **attributes))
        return made[0]

    def model(self, opset: int) -> str:
        """In base64. Its outputs are the last node's."""
        element = ELEMENT_TYPES[self.call.dtype]
        inputs = [
            helper.make_tensor_value_info(name, element, [f"{name}{n}" for n in range(rank)])
            for name, rank in self.ranks.items()
        ]
        outputs = [helper.make_tensor_value_info(y, element, None) for y in self.nodes[-1].output]
        graph = helper.make_graph(self.nodes, "activation", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid(_CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return base64.b64encode(model.SerializeToString()).decode()

    def _constant(self, value: float) -> str:
        dtype, bits = self.call.dtype, self.call.rounded(value)
        if np.isinf(held := self.call.widened(bits)) or (value and not held):
            raise Unsupported(f"a {dtype} constant cannot hold {value:g}")
        name = f"c{len(self._constants)}"
        tensor = helper.make_tensor(name, ELEMENT_TYPES[dtype], [], bits.tobytes(), True)
        self._constants.append(tensor)
        return name


def _along(op: str) -> Callable[..., str]:
    return lambda g, axis, temperature: g(op, "x", axis=axis % g.ranks["x"])


def _cell(op: str, outputs: int, **attributes: Any) -> Callable[..., str]:
    def build(g: Graph, batch_first: bool) -> str:
        state, hidden = list(g.ranks)[4:], g.call.shapes["w_hh"][1]
        return g(op, *"xwrb", "", *state, outputs=outputs, hidden_size=hidden, **attributes)

    return build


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


# For each op, the graphs to try: its operator, then what exporters write without one.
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
    "softmax": [_along("Softmax")],
    "log_softmax": [_along("LogSoftmax")],
    "rms_norm": [
        lambda g, eps, offset: g(
            "RMSNormalization", "x", g("Add", "weight", offset) if offset else "weight", epsilon=eps
        )
    ],
    "lstm": [_cell("LSTM", 3)],
    "gru": [_cell("GRU", 2, linear_before_reset=1)],
}


def candidates(call: Call) -> list[dict[str, Any]]:
    """The graphs that could serve `call`, best first, as JSON. Each has a model for each form."""
    if call.graph:
        return [_as_written(call.graph)]
    if call.activation not in GRAPHS:
        raise Unsupported("there is no ONNX graph for it")
    found = []
    for build in GRAPHS[call.activation]:
        graphs = [Graph(call, ranks) for ranks in _forms(call)]
        for graph in graphs:
            build(graph, **call.values)
        if any(node.attribute for node in graphs[0].nodes):
            require_float32_params(call)
        for opset in OPSETS:
            models = {" ".join(map(str, g.ranks.values())): g.model(opset) for g in graphs}
            found.append({"models": models, "opset": opset, "operators": _operators(graph.nodes)})
    return found


def _forms(call: Call) -> list[dict[str, int]]:
    """The rank of each input. The DNNL provider takes a node only if it knows them."""
    if "w_hh" in call.inputs:
        fed = {"x": 3, "w": 3, "r": 3, "b": 2}
        return [fed, fed | dict.fromkeys(call.inputs[5:], 3)]
    others = {name: len(call.shapes[name]) for name in call.inputs[1:]}
    return [{"x": rank, **others} for rank in (range(1, 9) if call.inputs else range(5))]


def _as_written(graph: str) -> dict[str, Any]:
    """A model's own nodes, for vectors. Another spelling would hide the faults of this one."""
    model = onnx.ModelProto.FromString(base64.b64decode(graph))
    model.graph.input[0].type.tensor_type.shape.dim.add().dim_param = "a"
    return {
        "models": {"1": base64.b64encode(model.SerializeToString()).decode()},
        "opset": next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")),
        "operators": _operators(model.graph.node),
        "own": True,
    }


def _operators(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [".".join(filter(None, (node.domain, node.op_type))) for node in nodes]
