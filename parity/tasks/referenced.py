"""From the options `reference`, `inputs` and `hold` to a running reference, and to its kernels."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backend import Absent
from parity.core import registry
from parity.core.assumptions import Assumptions
from parity.core.dtypes import find_float, find_format
from parity.core.format import FLOAT32, FLOAT64, FORMATS
from parity.core.limits import Limits, as_numbers, read_limits
from parity.core.results.cells import FROM_PYTHON
from parity.errors import UsageError
from parity.io.tensors import Address, read_tensors
from parity.references.connection import Connection
from parity.references.example import Example
from parity.references.kernel import LiveKernel
from parity.references.messages import Interface, Open
from parity.references.reference import Reference
from parity.runners.local_runner import LocalRunner
from parity.runners.runner import Runner
from parity.runners.worker_runner import WorkerRunner

from .settings import Settings
from .spec import Spec, read_spec


def open_examples(
    kernel: Spec, settings: Settings, wants_gradients: bool | None
) -> tuple[Example, ...]:
    """Starts the reference, and has it trace the example, in each type that was asked for.

    `wants_gradients` is None if the user named no direction.
    """
    for option, value in (("contract", settings.contract.contract), ("large", settings.large)):
        if value:
            raise UsageError(
                f"a reference has its own types and allowance, so it takes no {option}"
            )
    dtypes = [find_float(dtype, "beside a reference, dtype").name for dtype in settings.dtypes]
    out_dtype = settings.out_dtype and find_float(settings.out_dtype, "out_dtype").name
    function, holds = _python_function(settings.reference), _read_holds(settings)
    ranges = {name: limits and as_numbers(limits) for name, limits in holds.items()}
    example, opening = _read_example(settings.inputs, Open(wants_gradients, holds=ranges))

    connection = Connection(_start(function, example, settings))
    flags = _flags(function, settings, names_inputs=isinstance(connection.runner, WorkerRunner))

    def opened(dtype: str) -> Example:
        typed_flags = [*flags, "-d", dtype] if dtype else flags
        reference = Reference(
            function.label, typed_flags, connection, replace(opening, dtype=dtype)
        )
        if out_dtype or _widens_its_results(reference.interface):
            types = _returned_types(kernel, reference, out_dtype, settings.timeout)
            reference = reference.returning(types)
        return Example(reference, holds, settings.contract.assume or Assumptions())

    try:
        return tuple(map(opened, dict.fromkeys(dtypes or [""])))
    except BaseException:
        connection.runner.close()
        raise


def _flags(function: Spec, settings: Settings, *, names_inputs: bool) -> list[str]:
    """The words of a command line that asks for this reference again."""
    flags = ["--reference", function.text]
    if not names_inputs:
        flags += ["--inputs", FROM_PYTHON]
    elif settings.inputs is not None:
        inputs = settings.inputs
        flags += ["--inputs", inputs.text if isinstance(inputs, Spec) else str(inputs)]
    for hold in settings.holds:
        flags += ["--hold", hold]
    if settings.out_format:
        flags += ["--out-dtype", settings.out_format.name]
    for direction in settings.asked_directions:
        flags += ["--direction", direction]
    for name in settings.frozen:
        flags += ["--frozen", name]
    if settings.quick is not None:
        flags.append("--quick" if settings.quick else "--no-quick")
    return flags


def beside_a_reference(spec: Spec, settings: Settings) -> Spec:
    """The same kernel, as one that is called as its reference is.

    A built-in backend has no such kernel, so it runs the reference itself.
    """
    if spec.store:
        return spec
    if spec.backend.catalogued:
        try:
            backend_options = spec.backend.running_a_reference(spec.options)
        except UsageError as error:
            raise UsageError(f"{spec.text}: {error}") from None
        reference = _python_function(settings.reference)
        spec = replace(
            spec, functions=reference.functions, options={**reference.options, **backend_options}
        )
    elif not _is_python(spec):
        raise UsageError(
            f"beside a reference, a kernel is a Python function: wrap {spec.text} in one"
        )
    return replace(spec, backend=registry.load("hosts", "kernel"))


def _widens_its_results(interface: Interface) -> bool:
    """Whether it returns float64 for narrower inputs, and so leaves the type to the kernel."""
    inputs = (dtype for name, dtype in interface.dtypes.items() if name not in interface.cotangents)
    return FLOAT64.name not in inputs and FLOAT64.name in interface.results.values()


def _returned_types(
    kernel: Spec, reference: Reference, out_dtype: object, timeout: float
) -> list[str]:
    """The dtype of each result. It is the kernel's if the reference gives float64, or if the kernel
    gives the `out_dtype` that the user has allowed it; and else the reference's."""
    interface = reference.interface
    if kernel.store is not None:
        forward = (key for key in kernel.store.cells if key.direction == "forward")
        recorded = {key.out_dtype or key.dtype for key in forward}
        widest = next((name for name in reversed(FORMATS) if name in recorded), "")
        of_kernel: Mapping[str, str] = dict.fromkeys(interface.returned, widest)
    else:
        with closing(kernel.start(timeout)) as runner:
            live = LiveKernel(runner, interface, has_forward=True)
            of_kernel = live.dtypes_on(reference.example)
    types = []
    for name in interface.returned:
        due, given = interface.results[name], of_kernel.get(name, "")
        is_open = due == FLOAT64.name or (due in FORMATS and given == out_dtype)
        types.append(given if is_open and given in FORMATS else due)
    return types


def _start(function: Spec, example: Any, settings: Settings) -> Runner:
    """Starts the reference: in a worker, unless any part of its call was passed from Python."""
    host = registry.load("hosts", "reference")
    named: Any = {
        key: dict(spec.options)
        for key, spec in (("reference", function), ("inputs", example))
        if isinstance(spec, Spec) and not spec.functions
    }
    if not (function.functions or settings.kwargs) and (example is None or "inputs" in named):
        return WorkerRunner(function.text, "", host, named, settings.timeout)
    passed_function = function.functions[0] if function.functions else None
    try:
        return LocalRunner(function.text, host(named, passed_function, example, settings.kwargs))
    except Absent as error:
        raise UsageError(str(error)) from None


def _read_holds(settings: Settings) -> dict[str, Limits | None]:
    """The range that each held input stays in, or None if it stays as in the example.

    The option `range` holds the first input, which goes by the empty name.
    """
    holds: dict[str, Limits | None] = {}
    if settings.contract.range:
        holds[""] = settings.contract.range
    for hold in settings.holds:
        name, _, limits = hold.partition("=")
        holds[name.strip()] = read_limits(limits) if limits else None
    return holds


def _is_python(spec: Spec) -> bool:
    return issubclass(spec.backend, registry.load("functions", "python"))


def _python_function(function: Any) -> Spec:
    spec = read_spec(function)
    if not _is_python(spec):
        raise UsageError(
            f"a reference is a PyTorch function or module, such as k.py:plain, not {spec.text}"
        )
    return spec


def _read_example(inputs: Any, opening: Open) -> tuple[Any, Open]:
    """The example, and the message that opens the reference.

    The example is the Spec of a named function, or what was passed from Python. For a file it is
    None, and the file's tensors are put into the message.
    """
    if not isinstance(inputs, str | os.PathLike):
        return inputs, opening
    address = Address.of(os.fspath(inputs))
    if address.path.suffix == ".py" or not address.path.exists():
        return _python_function(os.fspath(inputs)), opening
    tensors, dtypes = {}, {}
    stored, _ = read_tensors(address, FLOAT32, booleans=True)
    for tensor in stored:
        dtypes[tensor.name] = dtype = FLOAT32.name if tensor.type == "text" else tensor.type
        values = np.asarray(tensor.whole())
        tensors[tensor.name] = (
            np.asarray(find_format(dtype).cast(values)) if tensor.is_float else values
        )
    return None, replace(opening, tensors=tensors, dtypes=dtypes)
