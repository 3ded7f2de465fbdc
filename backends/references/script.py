"""The part of a reproducer that calls a kernel. It holds the very caller that the check used."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from dataclasses import asdict
from types import ModuleType

from parity import layout
from parity.backend import Script
from parity.references import tiling
from parity.references.messages import FusedSample, Interface

from ..host import is_set
from ..python.file import KEEPS_CLASSES, loading_lines
from ..torch.cuda import tf32_lines
from . import caller, closures, copies, fresh_memory, jax_caller, torch_caller, trees

_OUR_IMPORTS = re.compile(
    r"^( *)from (parity\.|\.|__future__)\S* import (\([^)]*\)|.*)$", re.MULTILINE
)
_MODULES = {
    "numpy": [trees, caller],
    "torch": [trees, caller, closures, fresh_memory, torch_caller],
    "jax": [trees, caller, jax_caller],
}
_CALLERS = {
    "numpy": "Caller(f, g, interface)",
    "torch": "TorchCaller(f, g, interface, {device!r}, {compiled})",
    "jax": "JaxCaller(f, g, interface, jax.devices({platform!r})[0])",
}
_RUN = '''\
interface = SimpleNamespace(**{interface!r})
caller = {caller}


def run(*tensors):
    """Makes the call that showed the fault."""
    tensors = dict(zip({inputs!r}, map(caller.bits, tensors)))
    sample = SimpleNamespace(tensors=tensors, params={params}, layouts={layouts!r})
    sample.mode, sample.history = {mode!r}, {history!r}
    sample.tiling, sample.outputs = None, {{}}
    observed = {call}
    if {wants_gradients} and observed.backward_error:
        raise observed.backward_error
    assert not set({watched!r}) & set(observed.altered + observed.overrun), "it altered its input"
    results = [observed.results[name] for name in {results!r}]
    results = [y.detach() if torch.is_tensor(y) else y for y in results]
    return results[0] if len(results) == 1 else results'''
_AT_THE_REAL_SIZE = '''\
def on_copies(sample):
    """Calls it on copies of the sample's slices, and keeps each output's copy that is farthest from
    the true value at the fault."""
    sample.tiling, sample.outputs = {tiling}, {outputs!r}
    observed = caller(at_real_size(sample))
    for name, bits in results_of(caller, observed, sample)[0].items():
        ends = torch.from_numpy(bits).view(getattr(torch, caller.dtype_of(observed.results[name])))
        is_farther = is_greatest_farther(*ends.double().numpy(), float({truth!r}))
        observed.results[name] = ends[1].where(torch.as_tensor(is_farther), ends[0])
    return observed

'''


def script_for(
    options: Mapping[str, str],
    interface: Interface,
    sample: FusedSample,
    framework: str,
    truth: str,
) -> Script:
    """If the sample is one for an altered tensor, its output names that tensor. `truth` is the true
    value at the fault."""
    device = options.get("device", interface.device if framework == "torch" else "cpu")
    construction = _CALLERS[framework].format(
        compiled="torch.compile" if is_set(options, "compile") else None,
        device=device,
        platform=device.partition(":")[0],
    )
    watched = list(sample.outputs) if sample.when == "input" else []
    results = [] if watched else list(sample.outputs)
    run = _RUN.format(
        interface=asdict(interface),
        caller=construction,
        inputs=list(sample.tensors),
        params=_as_code(dict(sample.params)),
        call="on_copies(sample)" if sample.tiling else "caller(sample)",
        layouts=dict(sample.layouts),
        mode=sample.mode,
        history=sample.history,
        wants_gradients=not interface.gradients.keys().isdisjoint(results),
        watched=watched,
        results=results,
    )
    modules = [layout, *_MODULES[framework]]
    if sample.tiling:
        modules += [tiling, copies]
        outputs = {name: sample.outputs[name] for name in results}
        on_copies = _AT_THE_REAL_SIZE.format(
            tiling=_as_code(sample.tiling), outputs=outputs, truth=truth
        )
        run = f"{on_copies}\n{run}"
    if framework == "torch":
        options = {**options, KEEPS_CLASSES: ""}
    imports = ["from types import SimpleNamespace", "import torch"]
    imports += ["import jax"] if framework == "jax" else []
    lines = [
        *map(_text_of, modules),
        *imports,
        "torch.manual_seed(0)  # as when it was graded",
        *loading_lines(options, options.get("grad")),
        *([] if "grad" in options else ["g = None"]),
        *tf32_lines(options),
        run,
    ]
    arrays = "torch" if framework == "torch" else "numpy"
    return Script("\n".join(lines), arrays)


def _as_code(value: object) -> str:
    return re.sub(r"\b(?<!['\"])(inf|nan)\b(?!['\"])", r'float("\1")', repr(value))


def _text_of(module: ModuleType) -> str:
    """Its source, without the imports that a script has no use for."""
    return _OUR_IMPORTS.sub(r"\1pass", inspect.getsource(module)).replace("\npass\n", "\n")
