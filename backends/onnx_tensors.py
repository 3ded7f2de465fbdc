"""ONNX models of softmax and the recurrent cells. Built in the grading process."""

from __future__ import annotations

import base64
from typing import Any

from onnx import helper

from parity.backend import Call

from .onnx_graphs import ELEMENT_TYPES, IR_VERSION

OPERATORS = {"softmax": "Softmax", "log_softmax": "LogSoftmax", "lstm": "LSTM", "gru": "GRU"}
_OPSET = 17
_MOST_AXES = 8
_MOST_HIDDEN = 64  # hidden_size is an attribute, and a worker may have no `onnx` to set it with


def models(call: Call) -> dict[str, Any]:
    """A model for each form of call, as JSON."""
    operator = OPERATORS[call.activation]
    if "w_hh" not in call.inputs:
        forms = {
            f"{rank} {axis}": _model(call, {"x": rank}, {"y": rank}, axis=axis)
            for rank in range(1, _MOST_AXES + 1)
            for axis in range(rank)
        }
    else:
        state = dict.fromkeys(call.inputs[5:], 3)
        given, final = {"x": 3, "w": 3, "r": 3, "b": 2}, {name[0]: 3 for name in state}
        more = {"linear_before_reset": 1} if operator == "GRU" else {}
        forms = {
            f"{hidden} {int(bool(own))}": _model(
                call, {**given, "": 0, **own}, {"y": 4, **final}, hidden_size=hidden, **more
            )
            for hidden in range(1, _MOST_HIDDEN + 1)
            for own in (state, {})
        }
    return {"operator": operator, "opset": _OPSET, "forms": forms}


def _model(call: Call, inputs: dict[str, int], outputs: dict[str, int], **attributes: Any) -> str:
    """One node, whose tensors have these ranks. An empty name is an input that is left out."""
    node = helper.make_node(OPERATORS[call.activation], list(inputs), list(outputs), **attributes)
    given, made = (
        [
            helper.make_tensor_value_info(
                name, ELEMENT_TYPES[call.dtype], [f"{name}{axis}" for axis in range(rank)]
            )
            for name, rank in ranks.items()
            if name
        ]
        for ranks in (inputs, outputs)
    )
    graph, opsets = (
        helper.make_graph([node], "activation", given, made),
        [helper.make_opsetid("", _OPSET)],
    )
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    return base64.b64encode(model.SerializeToString()).decode()
