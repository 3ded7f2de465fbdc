"""From the options `reference`, `inputs` and `hold` to a running Reference, and to its kernels."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.backend import Absent
from parity.core import registry
from parity.core.format import FLOAT32
from parity.core.limits import Limits, read_limits
from parity.errors import UsageError
from parity.io.tensors import Address, read_tensors
from parity.references.host import Host, Hosting, Value
from parity.references.reference import Reference
from parity.runners.runner import LocalRunner, WorkerRunner

from .jobs import cores
from .options import Options, listed
from .spec import Spec, read_spec

_TIMEOUT, _MOST_WORKERS = 600, 4
OF_THE_CATALOGUE = ("dtype", "out_dtype", "as_good_as", "contract", "large")


def open_reference(options: Options, directions: list[str]) -> Reference:
    if odd := [key for key in OF_THE_CATALOGUE if options.get(key)]:
        raise UsageError(f"a reference has its own types and allowance, so it takes no {odd[0]}")
    reference, given = _function(options["reference"]), options.get("inputs")
    if given is None:
        raise UsageError("a reference needs an example: say --inputs k.py:example, or name a file")
    example, values = _example(given)
    named = {"reference": reference, "inputs": example}
    own: Any = {
        k: dict(v.options) for k, v in named.items() if isinstance(v, Spec) and not v.functions
    }
    tracer, flags = (
        registry.load("tracers", "torch"),
        ["--reference", reference.text, "--inputs", getattr(given, "text", str(given))],
    )
    runner: Hosting
    another = None
    if reference.functions or not (example is None or "inputs" in own):
        try:
            runner = LocalRunner(
                reference.text, tracer(own, *(reference.functions or [None])[:1], example)
            )
        except Absent as error:
            raise UsageError(str(error)) from None
        flags = flags[:2]
    else:
        another = partial(WorkerRunner, reference.text, "", tracer, own, _TIMEOUT)
        runner = another()
    holds = [str(text) for text in listed(options.get("hold"))]
    flags += [word for text in holds for word in ("--hold", text)]
    held: dict[str, Limits | None] = (
        {"": read_limits(options["range"])} if "range" in options else {}
    )
    for name, _, limits in (text.partition("=") for text in holds):
        held[name.strip()] = read_limits(limits) if limits else None
    label = f"reference:{reference.label}" if reference.functions else reference.label
    try:
        return Reference(
            label,
            flags,
            Host(runner, another, min(options.get("jobs") or cores(), _MOST_WORKERS)),
            values,
            held,
            directions,
        )
    except BaseException:
        runner.close()
        raise


def beside_a_reference(spec: Spec, options: Options) -> Spec:
    """A built-in backend runs the reference itself."""
    if spec.store:
        return spec
    if spec.backend.catalogued:
        try:
            own, reference = (
                spec.backend.running_a_reference(spec.options),
                _function(options["reference"]),
            )
        except UsageError as error:
            raise UsageError(f"{spec.text}: {error}") from None
        spec = replace(
            spec,
            backend=reference.backend,
            functions=reference.functions,
            options={**reference.options, **own},
        )
    elif not issubclass(spec.backend, registry.load("functions", "python")):
        raise UsageError(
            f"beside a reference, a kernel is a Python function: wrap {spec.text} in one"
        )
    return replace(spec, options={**spec.options, "fused": "true"})


def _function(given: Any) -> Spec:
    spec = read_spec(given)
    if not issubclass(spec.backend, registry.load("functions", "python")):
        raise UsageError(
            f"a reference is a PyTorch function or module, such as k.py:plain, not {spec.text}"
        )
    return spec


def _example(given: Any) -> tuple[Any, list[Value] | None]:
    """A function by name or what was passed from Python; or else the values of a file."""
    if not isinstance(given, str | os.PathLike):
        return given, None
    address = Address.of(os.fspath(given))
    if address.path.suffix == ".py" or not address.path.exists():
        return _function(os.fspath(given)), None
    values = []
    for tensor in read_tensors(address, FLOAT32, booleans=True)[0]:
        dtype = FLOAT32.name if tensor.type == "text" else tensor.type
        value = Value(tensor.name, np.asarray(tensor.whole()), dtype)
        values.append(value.holding(tensor.whole()) if tensor.is_float else value)
    return None, values
