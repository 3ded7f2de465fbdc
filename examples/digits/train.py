"""Trains one digit classifier with each backend's softrelu, and plots the losses side by side.

    python examples/digits/train.py OUT [BACKEND...]

The data are scikit-learn's 1,797 digits of 8 by 8 pixels, from E. Alpaydin and C. Kaynak's Optical
Recognition of Handwritten Digits (UCI Machine Learning Repository).
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from matplotlib.figure import Figure
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits

import parity

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]

BACKENDS = ("numpy", "onednn", "ort", "ort-dnnl", "torch")
HIDDEN, EPOCHS, BATCH, RATE, TRAINING = 64, 30, 50, 0.02, 1400


def train(backend: str, x: Floats, labels: Labels) -> tuple[dict[str, Floats], list[float]]:
    """Every backend has one start and order. Pixels stay 0 to 16, to reach softrelu's tails."""
    random = np.random.default_rng(0)
    shapes = {"w1": (64, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, 10), "b2": (10,)}
    p = {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    has_gradient = (
        parity.check(backend, "softrelu", inputs=[0.0], conditions=False).results[1].graded
    )
    losses = []
    with parity.open_kernel(backend, "softrelu") as softrelu:
        for _ in range(EPOCHS):
            total = 0.0
            for rows in random.permutation(len(x)).reshape(-1, BATCH):
                z = x[rows] @ p["w1"] + p["b1"]
                h = softrelu.forward(z)
                logits = h @ p["w2"] + p["b2"]
                logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
                target = np.eye(10, dtype=np.float32)[labels[rows]]
                total -= float((logs * target).sum())
                dlogits = (np.exp(logs) - target) / BATCH
                dh = dlogits @ p["w2"].T
                # onnxruntime has no gradients, so there it comes from the output, as MXNet's did.
                dz = softrelu.gradient(z, dh) if has_gradient else dh * -np.expm1(-h)
                steps = x[rows].T @ dz, dz.sum(0), h.T @ dlogits, dlogits.sum(0)
                p = {name: p[name] - RATE * step for name, step in zip(p, steps, strict=True)}
            losses.append(total / len(x))
    return p, losses


def save(weights: dict[str, Floats], path: Path) -> None:
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["pixels", "w1", "b1"], ["z"], "hidden"),
            helper.make_node("Softplus", ["z"], ["h"], "softrelu"),
            helper.make_node("Gemm", ["h", "w2", "b2"], ["logits"], "classes"),
        ],
        "digits",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 64])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


def plot(curves: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(1.5 + 2.1 * len(curves), 5), layout="constrained")
    axes = figure.subplots(2, len(curves), sharex=True, sharey="row", squeeze=False)
    (first, reference), *_ = curves.items()
    epochs = range(1, EPOCHS + 1)
    for (name, losses), above, below in zip(curves.items(), *axes, strict=True):
        above.semilogy(epochs, losses)
        above.set_title(name)
        below.plot(epochs, np.subtract(losses, reference))
        below.set_xlabel("epoch")
    axes[0, 0].set_ylabel("training loss")
    axes[1, 0].set_ylabel(f"minus {first}'s")
    figure.savefig(path, dpi=80)


def main(out: Path, backends: tuple[str, ...]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    pixels, labels = load_digits(return_X_y=True)
    x, curves = pixels.astype(np.float32), {}
    np.save(out / "test.npy", x[TRAINING:])
    print(
        "backend   final loss   test digits right   softrelu's inputs   its grade   logits move by"
    )
    for backend in backends:
        try:
            weights, curves[backend] = train(backend, x[:TRAINING], labels[:TRAINING])
        except parity.UsageError as error:
            print(f"{backend:9} skipped: {error}")
            continue
        save(weights, path := out / f"{backend.partition(':')[0]}.onnx")
        (logits,) = onnxruntime.InferenceSession(path).run(None, {"pixels": x[TRAINING:]})
        right = f"{(logits.argmax(1) == labels[TRAINING:]).sum()} of {len(logits)}"
        found = parity.audit(path, backend, inputs=out / "test.npy")
        assert found.audit is not None
        reached = "{:.1f} to {:.1f}".format(*found.audit.uses[0].range or ())
        print(
            f"{backend:9} {curves[backend][-1]:<12.8f} {right:19} {reached:19} "
            f"{found.results[0].status:11} {found.audit.effects[0].max_change:.1e}"
        )
    if not curves:
        sys.exit("no backend could run")
    plot(curves, out / "losses.png")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), tuple(sys.argv[2:]) or BACKENDS)
