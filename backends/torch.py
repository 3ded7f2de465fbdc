"""PyTorch on the CPU and on CUDA: one table of kernels, with gradients by autograd."""

from __future__ import annotations

import ctypes
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backend import Absent, Array, Backend, Call, Kernel, Launch, Provenance, Unsupported
from parity.errors import UsageError

from . import dnnl
from .host import PYTHON_OPTION, launch_python, plain_target, target_of


def _hardsigmoid(f: Any, x: Any, alpha: float, beta: float) -> Any:
    if (alpha, beta) != (1 / 6, 0.5):
        raise Unsupported("torch's hardsigmoid has no parameters")
    return f.hardsigmoid(x)


# Each takes torch.nn.functional, the tensor and the parameters.
KERNELS: dict[str, Callable[..., Any]] = {
    "relu": lambda f, x: f.relu(x),
    "relu6": lambda f, x: f.relu6(x),
    "leaky_relu": lambda f, x, negative_slope: f.leaky_relu(x, negative_slope),
    "prelu": lambda f, x, weight: f.prelu(x, x.new_full((1,), weight)),
    "thresholded_relu": lambda f, x, threshold: f.threshold(x, threshold, 0.0),
    "squared_relu": lambda f, x: f.relu(x).square(),
    "hardsigmoid": _hardsigmoid,
    "hardtanh": lambda f, x, min_val, max_val: f.hardtanh(x, min_val, max_val),
    "softshrink": lambda f, x, lambd: f.softshrink(x, lambd),
    "hardshrink": lambda f, x, lambd: f.hardshrink(x, lambd),
    "elu": lambda f, x, alpha: f.elu(x, alpha),
    "celu": lambda f, x, alpha: f.celu(x, alpha),
    "selu": lambda f, x: f.selu(x),
    "softplus": lambda f, x, beta: f.softplus(x, beta),
    "softrelu": lambda f, x: f.softplus(x),
    "logsigmoid": lambda f, x: f.logsigmoid(x),
    "exp": lambda f, x: x.exp(),
    "sigmoid": lambda f, x: x.sigmoid(),
    "tanh": lambda f, x: x.tanh(),
    "softsign": lambda f, x: f.softsign(x),
    "tanhshrink": lambda f, x: f.tanhshrink(x),
    "silu": lambda f, x: f.silu(x),
    "hardswish": lambda f, x: f.hardswish(x),
    "mish": lambda f, x: f.mish(x),
    "gelu": lambda f, x: f.gelu(x),
    "gelu_tanh": lambda f, x: f.gelu(x, approximate="tanh"),
    "quick_gelu": lambda f, x, alpha: x * (alpha * x).sigmoid(),
}
_WRITTEN_OUT = {"squared_relu": "relu(x).square()", "quick_gelu": "x * sigmoid(alpha * x)"}

# torch's words for a type that a kernel lacks, and for a parameter that a type cannot hold.
_REFUSAL = re.compile(
    r"not implemented for|does not support|without overflow|lambda must be in range"
)


class Torch(Backend):
    summary = "PyTorch on the CPU"
    options = PYTHON_OPTION

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        return launch_python(options)

    def __init__(self, options: Mapping[str, str]) -> None:
        try:
            import torch
        except ImportError as error:
            raise Absent(f"{error}: run `pip install torch==2.13.0`") from None
        torch.set_num_threads(1)
        self._torch: Any = torch
        self._device = torch.device("cpu")
        target = target_of(torch.backends.cpu.get_cpu_capability()) or plain_target()
        self._aten_target = target
        if target == "avx2" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            target = "avx2_vnni_2"  # where its oneDNN has 16-bit gelu, but refuses the gradient
        self.provenance = Provenance("torch", str(torch.__version__), target=target)

    def kernel(self, call: Call) -> Kernel:
        if call.activation not in KERNELS:
            raise Unsupported("torch has no such function")
        torch, function = self._torch, KERNELS[call.activation]

        def to_device(array: Array) -> Any:
            # Through integers: the bits arrive as they are, and numpy has no bfloat16.
            bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
            return bits.to(self._device).view(getattr(torch, call.dtype))

        def run(x: Array, dy: Array | None = None) -> Array:
            tensor = to_device(x).requires_grad_(dy is not None)
            result = function(torch.nn.functional, tensor, **call.params)
            if dy is not None:
                (result,) = torch.autograd.grad(result, tensor, to_device(dy))
            self._finish()
            if result.dtype == torch.bfloat16:
                return np.asarray(result.detach().cpu().view(torch.int16).numpy()).view(np.uint16)
            return np.asarray(result.detach().cpu().numpy())

        sample = call.zeros()
        arguments = (sample, sample) if call.direction == "gradient" else (sample,)
        try:
            provenance = self._first_run(lambda: run(*arguments))
        except RuntimeError as error:
            if _REFUSAL.search(str(error)):
                raise Unsupported(f"torch refuses it: {error}") from None
            raise
        details = provenance.details
        if call.activation in _WRITTEN_OUT:
            details += (f"no single function, so written as {_WRITTEN_OUT[call.activation]}",)
        if call.direction == "gradient":
            details += ("autograd",)
        portable = call.activation != "gelu" or sample.itemsize > 2 or call.direction == "forward"
        return Kernel(run, replace(provenance, details=details, portable=portable))

    def _first_run(self, run: Callable[[], Array]) -> Provenance:
        """Run once, to learn whether ATen does the work or hands it to torch's own oneDNN."""
        mkldnn = self._torch.backends.mkldnn
        ran = []
        if mkldnn.is_available():
            with mkldnn.verbose(mkldnn.VERBOSE_ON):
                ran = dnnl.traced(run)
        else:
            run()
        if not ran:
            return replace(self.provenance, kernel="ATen", target=self._aten_target)
        target = target_of(ran[-1]) or self._aten_target
        return replace(self.provenance, kernel=f"its own oneDNN {ran[-1]}", target=target)

    def _finish(self) -> None:
        """Wait until the device is done."""


class TorchCuda(Torch):
    summary = "PyTorch on an NVIDIA GPU"
    options = {**PYTHON_OPTION, "device": "the GPU's index (default 0)"}  # noqa: RUF012

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        _device_index(options)
        return super().launch(options)

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        torch, index = self._torch, _device_index(options)
        if torch.version.cuda is None:
            raise Absent(f"torch {torch.__version__} was built without CUDA")
        with warnings.catch_warnings(record=True) as caught:  # torch gives its reason as a warning
            warnings.simplefilter("always")
            available = torch.cuda.is_available()
        if not available:
            raise Absent("; ".join(["torch sees no CUDA GPU", *(str(w.message) for w in caught)]))
        if index >= torch.cuda.device_count():
            raise Absent(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}")
        self._device = torch.device("cuda", index)
        torch.cuda.set_device(self._device)
        major, minor = torch.cuda.get_device_capability(self._device)
        stack = (
            f"{torch.cuda.get_device_name(self._device)} (cuda:{index})",
            f"CUDA {torch.version.cuda}",
            f"driver {_driver_version()}",
        )
        self.provenance = replace(
            self.provenance, target=f"sm_{major}{minor}", stack=", ".join(stack)
        )

    def _first_run(self, run: Callable[[], Array]) -> Provenance:
        run()
        return replace(self.provenance, kernel="ATen CUDA")

    def _finish(self) -> None:
        # Kernels run asynchronously: this is where one's fault is raised.
        self._torch.cuda.synchronize(self._device)


def _device_index(options: Mapping[str, str]) -> int:
    match = re.fullmatch(r"(?:cuda:)?([0-9]{1,3})", options.get("device", "0"))
    if match is None:
        raise UsageError(f"device={options['device']} is not a GPU's index, such as 0 or cuda:1")
    return int(match[1])


def _driver_version() -> str:
    """The NVIDIA driver's release, from NVML, which ships with the driver."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return "unknown"
    text = ctypes.create_string_buffer(80)  # NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(text, ctypes.c_uint(len(text)))
        nvml.nvmlShutdown()
    return text.value.decode() or "unknown"
