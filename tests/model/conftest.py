import onnx
import pytest
from onnx import parser

HEADER = '<ir_version: 9, opset_import: ["" : {opset}, "com.microsoft" : 1, "own" : 1]>'


@pytest.fixture
def written(tmp_path):
    """Saves a model from ONNX's text form, with each node named for its output."""

    def write(body, signature="(float[batch, 8] x) => (float[batch, 8] y)", more="", opset=20):
        model = parser.parse_model(
            f"{HEADER.format(opset=opset)} g {signature} {{ {body} }} {more}"
        )
        for node in model.graph.node:
            node.name = node.output[0]
        onnx.save(model, tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return write
