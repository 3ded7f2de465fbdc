"""PyTorch on an NVIDIA GPU."""

from __future__ import annotations

import ctypes
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

from parity.backend import Absent, Call, Launch, Provenance
from parity.errors import UsageError

from .torch import OPTIONS, Torch


class TorchCuda(Torch):
    summary = "PyTorch on an NVIDIA GPU"
    variables = (
        "CUBLAS_WORKSPACE_CONFIG",
        "CUDA_VISIBLE_DEVICES",
        "NVIDIA_TF32_OVERRIDE",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    )
    options = {**OPTIONS, "device": "the GPU's index (default 0)"}  # noqa: RUF012

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        _device_index(options)
        return super().launch(options)

    @classmethod
    def _script_setup(cls, options: Mapping[str, str]) -> list[str]:
        return [f'torch.set_default_device("cuda:{_device_index(options)}")']

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        torch, index = self._torch, _device_index(options)
        if torch.version.cuda is None:
            raise Absent(
                f"torch {torch.__version__} was built without CUDA: with an NVIDIA GPU, "
                "run `pip install --force-reinstall torch`"
            )
        with warnings.catch_warnings(record=True) as caught:  # torch gives its reason as a warning
            warnings.simplefilter("always")
            available = torch.cuda.is_available()
        if not available:
            advice = "torch sees no CUDA GPU: see what `nvidia-smi` says"
            raise Absent("; ".join([advice, *(str(w.message) for w in caught)]))
        if index >= torch.cuda.device_count():
            raise Absent(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}")
        self._device = torch.device("cuda", index)
        torch.cuda.set_device(self._device)
        major, minor = torch.cuda.get_device_capability(self._device)
        name = f"{torch.cuda.get_device_name(self._device)} (cuda:{index})"
        stack = f"{name}, CUDA {torch.version.cuda}, driver {_driver_version()}"
        self.provenance = replace(self.provenance, target=f"sm_{major}{minor}", stack=stack)

    def _first_run(self, call: Call, run: Callable[[], object]) -> Provenance:
        if "w_hh" not in call.inputs:
            run()
            return replace(self.provenance, kernel="ATen CUDA")
        with self._torch.autograd.profiler.profile() as profile:  # Only it says if cuDNN ran.
            run()
        if any("cudnn_rnn" in event.name for event in profile.function_events):
            cudnn, major = self._torch.backends.cudnn, int(self.provenance.target[3:-1])
            # By default torch lets cuDNN round float32 to TF32's 11 bits in products.
            allowed = cudnn.allow_tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
            allowed = allowed and call.dtype == "float32" and major >= 8
            details = ("TF32 allowed",) if allowed else ()
            return replace(self.provenance, kernel=f"cuDNN {cudnn.version()}", details=details)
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
