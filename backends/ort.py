"""onnxruntime's CPU provider."""

from __future__ import annotations

import base64
import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from parity.backend import Absent, Array, Backend, Call, Kernel, Launch, Provenance, Unsupported
from parity.errors import unknown

from .host import PYTHON_OPTION, cpu_target, launch_python

DOMAIN_OPTION = {"domain": "whose GELU operators to try first: ai.onnx or com.microsoft"}

_DOMAINS = ("ai.onnx", "com.microsoft")
_BFLOAT16 = 16  # in ONNX's TensorProto.DataType
_FATAL = 4


class Ort(Backend):
    summary = "onnxruntime's CPU provider"
    options = {**PYTHON_OPTION, **DOMAIN_OPTION}  # noqa: RUF012
    provider = "CPUExecutionProvider"
    domain = "ai.onnx"

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        if options.get("domain", cls.domain) not in _DOMAINS:
            raise unknown("domain", options["domain"], _DOMAINS)
        return launch_python(options)

    @classmethod
    def prepare(cls, call: Call) -> Any:
        from .onnx_graphs import candidates

        return candidates(call)

    def __init__(self, options: Mapping[str, str]) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise Absent(f"{error}: run `pip install onnxruntime`") from None
        onnxruntime.set_default_logger_severity(_FATAL)
        onnxruntime.disable_telemetry_events()
        self._ort = onnxruntime
        self._contrib_first = options.get("domain", self.domain) == "com.microsoft"
        self.provenance = Provenance("onnxruntime", onnxruntime.__version__, target=cpu_target())
        if self.provider not in onnxruntime.get_available_providers():
            raise Absent(
                f"this build of onnxruntime {onnxruntime.__version__} has no {self.provider}"
            )

    def kernel(self, call: Call) -> Kernel:
        sample = call.zeros()
        reason = f"onnxruntime has no {call.dtype} kernel for it"
        for candidate in sorted(call.prepared, key=self._is_second_choice):
            with tempfile.TemporaryDirectory() as folder:
                session = self._load(base64.b64decode(candidate["model"]), folder)
                if session is None:
                    continue
                _run(session, sample)
                events = json.loads(Path(session.end_profiling()).read_text())
            # get_providers() lists every provider either way; only the profile says who ran a node.
            nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
            if {node["provider"] for node in nodes} == {self.provider}:
                provenance = self._describe(candidate, [node["op_name"] for node in nodes])
                return self._ready(Kernel(lambda x: _run(session, x), provenance), sample)  # noqa: B023
            reason = f"{self.provider} leaves it to the CPU provider"
        raise Unsupported(reason)

    def _is_second_choice(self, candidate: Mapping[str, Any]) -> bool:
        return self._contrib_first and not candidate["operators"][0].startswith("com.microsoft")

    def _ready(self, kernel: Kernel, sample: Array) -> Kernel:
        """A last look at a kernel whose nodes all ran on the provider."""
        return kernel

    def _load(self, model: bytes, folder: str) -> Any:
        """A session that profiles into `folder`, or None if this build cannot run the model."""
        options = self._ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _FATAL
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        try:
            session = self._ort.InferenceSession(model, options, providers=[self.provider])
        except Exception as error:  # onnxruntime's exceptions share no base of their own
            kind = type(error).__name__
            if kind in ("NotImplemented", "InvalidGraph") or "opset" in str(error).lower():
                return None
            raise
        session.disable_fallback()
        return session

    def _describe(self, candidate: Mapping[str, Any], ran: list[str]) -> Provenance:
        written = " ".join(candidate["operators"])
        kernel = " ".join(name for name in ran if name != "Cast")
        details = [f"opset {candidate['opset']}"]
        if len(candidate["operators"]) > 1:
            details.append(f"no single operator, so the graph that exporters write: {written}")
        elif kernel != written:
            details.append(f"for {written}")
        if "Cast" in ran:
            details.append("inserted casts")
        return replace(self.provenance, kernel=kernel, details=tuple(details))


def _run(session: Any, x: Array) -> Array:
    if x.dtype != np.uint16:
        y: Array = session.run(None, {"x": x})[0]
        return y
    y, binding = np.zeros_like(x), session.io_binding()
    binding.bind_input("x", "cpu", 0, _BFLOAT16, x.shape, x.ctypes.data)
    binding.bind_output(session.get_outputs()[0].name, "cpu", 0, _BFLOAT16, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    return y
