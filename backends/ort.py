"""onnxruntime's CPU provider."""

from __future__ import annotations

import base64
import json
import tempfile
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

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
from parity.core.rnn_weights import convert_weights
from parity.layout import Layout, poisoned

from . import composed
from .host import PYTHON_OPTION, choice, cpu_target, launch_python

OPTIONS = {
    "domain": "whose GELU operators to try first: ai.onnx or com.microsoft",
    "opt": "the graph's optimisation level: all (default), extended, basic or none",
}

_DOMAINS = ("ai.onnx", "com.microsoft")
_LEVELS = {
    "all": "ORT_ENABLE_ALL",
    "extended": "ORT_ENABLE_EXTENDED",
    "basic": "ORT_ENABLE_BASIC",
    "none": "ORT_DISABLE_ALL",
}
_SCRIPT = """\
import onnxruntime as ort

# {operators}, at opset {opset}
model = bytes.fromhex(
{model}
)
options = ort.SessionOptions()
options.intra_op_num_threads = {threads}
options.graph_optimization_level = ort.GraphOptimizationLevel.{level}
session = ort.InferenceSession(model, options, providers=["{provider}"])
assert "{provider}" in session.get_providers()


def run(x):
    return session.run(None, {{"x": x}})[0]"""
_BFLOAT16 = 16  # in ONNX's TensorProto.DataType
_FATAL = 4


class Ort(Backend):
    summary = "onnxruntime's CPU provider"
    options = {**PYTHON_OPTION, **OPTIONS}  # noqa: RUF012
    runs_models = True
    provider = "CPUExecutionProvider"
    domain = "ai.onnx"

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        choice(options, "domain", _DOMAINS), choice(options, "opt", list(_LEVELS))
        return launch_python(options)

    @classmethod
    def prepare(cls, call: Call) -> Any:
        from . import onnx_graphs, onnx_tensors

        if call.direction != "forward":
            raise Unsupported("onnxruntime computes no gradients")
        call = composed.part_of(call) if composed.serves(call) else call
        if call.activation in onnx_tensors.OPERATORS:
            return onnx_tensors.models(call)
        return onnx_graphs.candidates(call)

    @classmethod
    def script(
        cls, call: Call, options: Mapping[str, str], layout: Layout, ran: Provenance
    ) -> Script | None:
        if call.dtype == "bfloat16":  # numpy cannot hand it over
            return None
        (candidate, *_) = (c for c in call.prepared if _is_described(c, ran))
        model = base64.b64decode(candidate["models"][len(layout.shape)]).hex()
        setup = _SCRIPT.format(
            operators=" ".join(candidate["operators"]),
            opset=candidate["opset"],
            model="\n".join(f'    "{line}"' for line in textwrap.wrap(model, 88)),
            threads=layout.threads,
            level=_LEVELS[choice(options, "opt", list(_LEVELS))],
            provider=cls.provider,
        )
        return Script(setup)

    def __init__(self, options: Mapping[str, str]) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise Absent(f"{error}: run `pip install onnxruntime`") from None
        onnxruntime.set_default_logger_severity(_FATAL)
        onnxruntime.disable_telemetry_events()
        self._ort = onnxruntime
        self._threads, self._level = 1, choice(options, "opt", list(_LEVELS))
        self._contrib_first = options.get("domain", self.domain).lower() == "com.microsoft"
        self.provenance = Provenance("onnxruntime", onnxruntime.__version__, target=cpu_target())
        if self.provider not in onnxruntime.get_available_providers():
            raise Absent(
                f"this build of onnxruntime {onnxruntime.__version__} has no {self.provider}"
            )

    def use_threads(self, count: int) -> None:
        self._threads = count

    def kernel(self, call: Call) -> Kernel:
        if composed.serves(call):
            return composed.kernel(self, call)
        if call.inputs:
            return self._on_tensors(call)
        reason = f"onnxruntime has no {call.dtype} kernel for it"
        for candidate in sorted(call.prepared, key=self._is_second_choice):
            session, nodes = self._vector_session(candidate, call.zeros())
            if session is not None:
                run = self._by_rank(candidate, session)
                return Kernel(
                    run,
                    self._heard(self._describe(candidate, nodes), call, partial(run, call.zeros())),
                )
            if nodes:
                reason = f"{self.provider} leaves it to the CPU provider"
        raise Unsupported(reason)

    def _on_tensors(self, call: Call) -> Kernel:
        """A session is made for each call, since the axis and the hidden size are attributes."""
        written = {"operators": [call.prepared["operator"]], "opset": call.prepared["opset"]}
        ran = [self.provenance]

        def infer(form: str, feeds: Mapping[str, Array]) -> list[Array]:
            if call.dtype == "bfloat16" or form not in call.prepared["forms"]:
                raise Unsupported(f"onnxruntime has no {call.dtype} kernel for it")
            try:
                session, nodes = self._profiled(
                    call.prepared["forms"][form], lambda s: s.run(None, feeds)
                )
            except Exception as error:  # Its float64 cells load, and refuse only when run.
                if "does not support double" not in str(error):
                    raise
                session, nodes = None, []
            if session is None:
                why = f"{self.provider} leaves it to the CPU provider"
                raise Unsupported(
                    why if nodes else f"onnxruntime has no {call.dtype} kernel for it"
                )
            ran[0] = self._heard(
                self._describe(written, nodes), call, lambda: session.run(None, feeds)
            )
            return list(session.run(None, feeds))

        def softmax(x: Array, axis: int = -1) -> Array:
            return infer(f"{x.ndim} {axis % x.ndim}", {"x": x})[0]

        def cell(x: Array, batch_first: bool = False, **t: Array) -> tuple[Array, ...]:
            """onnxruntime refuses layout=1, so a batch-major x is transposed, as exporters do."""
            w, r, b = convert_weights([t[name] for name in call.inputs[1:5]], "torch", "onnx")
            state = {name: t[name][None] for name in call.inputs[5:] if name in t}
            feeds = {"x": x.swapaxes(0, int(batch_first)).copy(), "w": w, "r": r, "b": b, **state}
            y, *final = infer(f"{r.shape[2]} {int(bool(state))}", feeds)
            return y[:, 0].swapaxes(0, int(batch_first)), *(part[0] for part in final)

        run = cell if "w_hh" in call.inputs else composed.tempered(softmax, call)
        return Kernel(run, self.provenance, lambda: ran[0])

    def _vector_session(self, candidate: Mapping[str, Any], sample: Array) -> tuple[Any, list[str]]:
        return self._profiled(candidate["models"][sample.ndim], lambda s: _run(s, sample))

    def _profiled(self, model: str, run: Callable[[Any], object]) -> tuple[Any, list[str]]:
        """A session, if all its nodes run on the provider; and the nodes."""
        with tempfile.TemporaryDirectory() as folder:
            session = self._load(base64.b64decode(model), folder)
            if session is None:
                return None, []
            run(session)
            events = json.loads(Path(session.end_profiling()).read_text())
        # get_providers() lists every provider either way; only the profile says who ran a node.
        nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
        own = {node["provider"] for node in nodes} == {self.provider}
        return session if own else None, [node["op_name"] for node in nodes]

    def _by_rank(self, candidate: Mapping[str, Any], first: Any) -> Callable[[Array], Array]:
        sessions = {(1, 1): first}

        def run(x: Array) -> Array:
            if (key := (x.ndim, self._threads)) not in sessions:
                sessions[key], _ = self._vector_session(candidate, np.zeros((2,) * x.ndim, x.dtype))
            if sessions[key] is None:
                raise Unsupported(f"{self.provider} does not take this rank")
            return _run(sessions[key], x)

        return run

    def _is_second_choice(self, candidate: Mapping[str, Any]) -> bool:
        return self._contrib_first and not candidate["operators"][0].startswith("com.microsoft")

    def _heard(self, ran: Provenance, call: Call, run: Callable[[], object]) -> Provenance:
        """A last look at a kernel whose nodes all ran on the provider."""
        return ran

    def _load(self, model: bytes, folder: str) -> Any:
        """A session that profiles into `folder`, or None if this build cannot run the model."""
        options = self._ort.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        level = getattr(self._ort.GraphOptimizationLevel, _LEVELS[self._level])
        options.graph_optimization_level = level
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
        if session.get_session_options().graph_optimization_level != level:
            raise Failed(f"opt={self._level} did not take effect")
        session.disable_fallback()
        return session

    def _describe(self, candidate: Mapping[str, Any], ran: list[str]) -> Provenance:
        written = " ".join(candidate["operators"])
        kernel = " ".join(name for name in ran if name != "Cast")
        details = [f"opset {candidate['opset']}"]
        if "own" in candidate:
            details.append(f"the model's own {written}")
        elif len(candidate["operators"]) > 1:
            details.append(f"no single operator, so the graph that exporters write: {written}")
        elif kernel != written or self.provider != Ort.provider:
            details.append(f"for {written}")
        if self._level != "all":
            details.append(f"optimisation {self._level}")
        if "Cast" in ran:
            details.append("inserted casts")
        return replace(self.provenance, kernel=kernel, details=tuple(details))


def _is_described(candidate: Mapping[str, Any], ran: Provenance) -> bool:
    written = " ".join(candidate["operators"])
    named = ran.kernel == written or any(words.endswith(f" {written}") for words in ran.details)
    return named and f"opset {candidate['opset']}" in ran.details


def _run(session: Any, x: Array) -> Array:
    if x.dtype != np.uint16:
        y: Array = session.run(None, {"x": x})[0]
        return y
    x = np.require(x, requirements="C")  # as onnxruntime's own binding does
    y, binding = poisoned(x.shape, x.dtype), session.io_binding()
    binding.bind_input("x", "cpu", 0, _BFLOAT16, x.shape, x.ctypes.data)
    binding.bind_output(session.get_outputs()[0].name, "cpu", 0, _BFLOAT16, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    return y
