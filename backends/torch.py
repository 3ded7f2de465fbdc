"""PyTorch on the CPU and on CUDA: one table of kernels, with gradients by autograd."""

from __future__ import annotations

import ctypes
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from parity.backend import (
    Absent,
    Array,
    Backend,
    Call,
    Failed,
    Kernel,
    Launch,
    Provenance,
    Script,
    Unsupported,
)
from parity.errors import UsageError
from parity.layout import Layout

from . import dnnl, torch_tensors
from .arrays import from_tensor, to_tensor
from .host import PYTHON_OPTION, choice, cpu_target, is_set, launch_python, plain_target, target_of
from .torch_kernels import WRITTEN_OUT, expression

# For each value of isa=: its family, and the limits for torch's own oneDNN and its MKL.
_ISAS = {
    "default": ("pre_avx2", {"ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}),
    "avx2": ("avx2", {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}),
    "avx512": ("avx512", {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}),
}
_ISA_NAMES = {"sse41": "default", "avx512_core": "avx512"}  # as the onednn backend spells them
_OPTIONS = {
    **PYTHON_OPTION,
    "compile": "true to run each function through torch.compile",
    "inplace": "true for the forms that overwrite x",
}
_MOST_COMPILATIONS = 64  # of one function; past its default of 8, torch goes back to eager

# torch's words for a type that a kernel lacks, and for a parameter that a type cannot hold.
_REFUSAL = re.compile(
    r"not implemented for|does not support|without overflow|lambda must be in range"
)


class Torch(Backend):
    summary = "PyTorch on the CPU"
    variables: ClassVar[tuple[str, ...]] = (
        "ATEN_CPU_CAPABILITY",
        "MKL_CBWR",
        "MKL_ENABLE_INSTRUCTIONS",
        "MKL_VML_MODE",
        "TORCHDYNAMO_DISABLE",
        "TORCH_COMPILE_DISABLE",
    )
    options = {**_OPTIONS, "isa": "the widest instruction set: default, avx2 or avx512"}  # noqa: RUF012

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        is_set(options, "inplace"), is_set(options, "compile")
        launch = launch_python(options)
        return replace(launch, environment={**launch.environment, **_isa_variables(options)})

    @classmethod
    def script(
        cls, call: Call, options: Mapping[str, str], layout: Layout, ran: Provenance
    ) -> Script:
        forward = call.direction == "forward"
        lines = ["import torch", "import torch.nn.functional as F", ""]
        if cls is TorchCuda:
            lines.append(f'torch.set_default_device("cuda:{_device_index(options)}")')
        lines += [f"torch.set_num_threads({layout.threads})", "", ""]
        lines += ["@torch.compile(fullgraph=True, dynamic=True)"] * is_set(options, "compile")
        lines.append(f"def {'run' if forward else 'forward'}(x):")
        lines.append(f"    return {expression(call, is_set(options, 'inplace'))}")
        if not forward:
            lines.append("\n\ndef run(x, dy):")
            lines.append("    return torch.autograd.grad(forward(x.requires_grad_()), x, dy)[0]")
        return Script("\n".join(lines), "torch", _isa_variables(options))

    def __init__(self, options: Mapping[str, str]) -> None:
        self._isa = _isa(options)
        # torch takes ATEN_CPU_CAPABILITY on trust, and would then run instructions that fault.
        if self._isa and _width(cpu_target()) < _width(_ISAS[self._isa][0]):
            raise Failed(f"isa={options['isa']} did not take effect: this CPU is {cpu_target()}")
        try:
            import torch
        except ImportError as error:
            raise Absent(f"{error}: run `pip install torch==2.13.0`") from None
        torch.set_num_threads(1)
        self._torch: Any = torch
        self._on_tensors = torch_tensors.kernels(torch)
        self._device = torch.device("cpu")
        self._inplace, self._compile = is_set(options, "inplace"), is_set(options, "compile")
        target = target_of(torch.backends.cpu.get_cpu_capability()) or plain_target()
        self._aten_target = target
        self._require_isa(target)
        if target == "avx2" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            target = "avx2_vnni_2"  # where its oneDNN has 16-bit gelu, but refuses the gradient
        self.provenance = Provenance("torch", str(torch.__version__), target=target)
        if self._compile:  # The first compilation is slow, and start-up is allowed more time.
            self._function("x + 1")(torch.ones(2))

    def use_threads(self, count: int) -> None:
        if count != self._torch.get_num_threads():
            self._torch.set_num_threads(count)

    def kernel(self, call: Call) -> Kernel:
        if call.activation in self._on_tensors:
            return self._tensor_kernel(call)
        torch, function = self._torch, self._function(expression(call, self._inplace))

        def to_device(array: Array) -> Any:
            return to_tensor(torch, array, call.dtype, self._device)

        def run(x: Array, dy: Array | None = None) -> Array:
            tensor = to_device(x).requires_grad_(dy is not None)
            result = function(tensor)
            if dy is not None:
                (result,) = torch.autograd.grad(result, tensor, to_device(dy))
            elif self._inplace and result.data_ptr() != tensor.data_ptr():
                raise Failed("inplace=true did not take effect: the result is another tensor")
            self._finish()
            return from_tensor(torch, result)

        sample = call.zeros()
        arguments = (sample, sample) if call.direction == "gradient" else (sample,)
        return Kernel(run, self._described(call, lambda: run(*arguments)))

    def _tensor_kernel(self, call: Call) -> Kernel:
        torch, function = self._torch, self._on_tensors[call.activation]
        if self._inplace or (self._compile and "w_hh" in call.inputs):
            raise Unsupported(
                f"torch has no {'in-place' if self._inplace else 'compiled'} form of it"
            )
        function, ran = self._compiled(function), [self.provenance]

        def once(given: dict[str, Any]) -> tuple[Array, ...]:
            for name in given.keys() & {*call.inputs, "dy"}:
                given[name] = to_tensor(torch, given[name], call.dtype, self._device)
            dy = given.pop("dy", None)
            given["x"].requires_grad_(dy is not None)
            got = function(**given)
            if dy is not None:
                got = torch.autograd.grad(got, given["x"], dy)
            self._finish()
            return tuple(from_tensor(torch, y) for y in (got if isinstance(got, tuple) else [got]))

        def run(**given: Any) -> tuple[Array, ...]:
            outputs: list[tuple[Array, ...]] = []
            ran[0] = self._described(call, lambda: outputs.append(once(given)))
            return outputs[0]

        return Kernel(run, self.provenance, lambda: ran[0])

    def _described(self, call: Call, run: Callable[[], object]) -> Provenance:
        """What serves this run."""
        try:
            provenance = self._first_run(call, run)
        except RuntimeError as error:
            if _REFUSAL.search(str(error)):
                raise Unsupported(f"torch refuses it: {error}") from None
            raise
        self._require_isa(provenance.target)
        if self._compile:
            provenance = replace(provenance, kernel="compiled by Inductor")
        details = provenance.details + ("in place",) * self._inplace
        if written := {**WRITTEN_OUT, **torch_tensors.WRITTEN_OUT}.get(call.activation):
            details += (f"no single function, so written as {written}",)
        if call.direction == "gradient":
            details += ("autograd",)
        by_onednn = call.activation == "gelu" and call.direction == "gradient"
        return replace(
            provenance, details=details, portable=not by_onednn or "16" not in call.dtype
        )

    def _function(self, text: str) -> Callable[[Any], Any]:
        names = {"F": self._torch.nn.functional, "torch": self._torch}
        return self._compiled(eval(f"lambda x: {text}", names))

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As it is, unless compile=true."""
        torch = self._torch
        if not self._compile:
            return function
        torch.compiler.reset()

        def watched(*arguments: Any, **named: Any) -> Any:
            return function(*arguments, **named), torch.compiler.is_compiling()

        compiled = torch.compile(watched, fullgraph=True, dynamic=True)
        limit = torch._dynamo.config.patch(cache_size_limit=_MOST_COMPILATIONS)

        def run(*arguments: Any, **named: Any) -> Any:
            with limit:
                y, was_compiled = compiled(*arguments, **named)
            if not was_compiled:
                raise Failed("compile=true did not take effect: torch ran the function eagerly")
            return y

        return run

    def _require_isa(self, target: str) -> None:
        if self._isa and target != _ISAS[self._isa][0]:
            raise Failed(f"isa={self._isa} did not take effect: torch runs {target} code")

    def _first_run(self, call: Call, run: Callable[[], object]) -> Provenance:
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
    variables = (
        "CUBLAS_WORKSPACE_CONFIG",
        "CUDA_VISIBLE_DEVICES",
        "NVIDIA_TF32_OVERRIDE",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    )
    options = {**_OPTIONS, "device": "the GPU's index (default 0)"}  # noqa: RUF012

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        _device_index(options)
        return super().launch(options)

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
            raise Absent(
                "; ".join(
                    [
                        "torch sees no CUDA GPU: see what `nvidia-smi` says",
                        *(str(w.message) for w in caught),
                    ]
                )
            )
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
            details = ("TF32 allowed",) * (call.dtype == "float32" and major >= 8 and allowed)
            return replace(self.provenance, kernel=f"cuDNN {cudnn.version()}", details=details)
        return replace(self.provenance, kernel="ATen CUDA")

    def _finish(self) -> None:
        # Kernels run asynchronously: this is where one's fault is raised.
        self._torch.cuda.synchronize(self._device)


def _isa(options: Mapping[str, str]) -> str | None:
    if "isa" not in options:
        return None
    isa = choice(options, "isa", [*_ISAS, *_ISA_NAMES])
    return _ISA_NAMES.get(isa, isa)


def _isa_variables(options: Mapping[str, str]) -> dict[str, str]:
    isa = _isa(options)
    return {"ATEN_CPU_CAPABILITY": isa, **_ISAS[isa][1]} if isa else {}


def _width(target: str) -> int:
    return 2 if target.startswith("avx512") else int(target.startswith("avx2"))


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
