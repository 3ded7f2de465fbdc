"""Converted weights give the same sequence in real Keras, torch and onnxruntime layers."""

import os

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from parity import UsageError, convert_weights

pytestmark = pytest.mark.usefixtures("no_search")

X = np.random.default_rng(0).normal(size=(20, 2, 3)).astype(np.float32)
HIDDEN = 6


def torch_layer(cell):
    torch.manual_seed(0)
    return getattr(torch.nn, cell)(3, HIDDEN)


def by_torch(cell, weights):
    layer = torch_layer(cell)
    with torch.no_grad():
        for parameter, array in zip(layer.parameters(), weights, strict=True):
            parameter.copy_(torch.from_numpy(array))
        return layer(torch.from_numpy(X))[0].numpy()


def by_onnxruntime(cell, weights):
    more = {"linear_before_reset": 1} if cell == "GRU" else {}
    graph = helper.make_graph(
        [helper.make_node(cell, list("xwrb"), ["y"], hidden_size=HIDDEN, **more)],
        "cell",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, X.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        list(map(numpy_helper.from_array, weights, "wrb")),
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0][:, 0]


def keras_layer(cell, **options):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    layer = getattr(keras.layers, cell)(
        HIDDEN, return_sequences=True, bias_initializer="uniform", **options
    )
    layer.build((None, None, 3))
    return layer


def by_keras(cell, weights):
    layer = keras_layer(cell)
    layer.set_weights(weights)
    return np.asarray(layer(X.swapaxes(0, 1))).swapaxes(0, 1)


RUN = {"torch": by_torch, "onnx": by_onnxruntime, "keras": by_keras}


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@pytest.mark.slow
def test_every_layout_gives_the_same_sequence(cell):
    own = [parameter.detach().numpy() for parameter in torch_layer(cell).parameters()]
    sources = {"torch": own, "keras": keras_layer(cell).get_weights()}
    sources["onnx"] = convert_weights(own, "cudnn", "onnx")
    for source, weights in sources.items():
        expected = RUN[source](cell, weights)
        through_miopen = convert_weights(weights, source, "MIOpen")
        for target in RUN.keys() - {source}:
            converted = convert_weights(weights, source, target)
            assert np.abs(RUN[target](cell, converted) - expected).max() < 2e-6
            again = convert_weights(through_miopen, "miopen", target)
            assert all(map(np.array_equal, again, converted))
    unconverted = [own[0][None], own[1][None], np.concatenate(own[2:])[None]]
    assert np.abs(by_onnxruntime(cell, unconverted) - by_torch(cell, own)).max() > 0.05


@pytest.mark.parametrize(("blocks", "order"), [(4, [0, 1, 3, 2]), (3, [1, 0, 2])])
def test_miopen_has_ifoc_and_zrh_and_biases_may_be_left_out(blocks, order):
    weights = np.arange(blocks)[:, None]
    converted = convert_weights([weights, weights], "torch", "miopen")
    assert [part.ravel().tolist() for part in converted] == [order, order]


@pytest.mark.slow
def test_a_keras_gru_that_resets_first_is_refused():
    with pytest.raises(UsageError, match="reset_after=False"):
        convert_weights(keras_layer("GRU", reset_after=False).get_weights(), "keras", "torch")


@pytest.mark.parametrize(
    ("shapes", "source", "words"),
    [
        ([(3, 24), (6, 24), (24,)], "torch", r"w_ih \(GH, I\).* these have shapes \(3, 24\)"),
        ([(2, 24, 3), (2, 24, 6)], "onnx", "one layer and direction"),
        ([(3, 24)], "keras", "recurrent_kernel"),
        ([(24, 3), (24, 6)], "pytorch", "did you mean 'torch'"),
    ],
)
def test_weights_of_another_form_get_a_message(shapes, source, words):
    with pytest.raises(UsageError, match=words):
        convert_weights(list(map(np.zeros, shapes)), source, "onnx")
