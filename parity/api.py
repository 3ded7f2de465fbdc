"""The Python API. The command line calls it too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from parity.backend import Function
from parity.core import registry
from parity.core.dtypes import find_float
from parity.core.format import Format, read_number
from parity.core.results import Blame, CellKey, Results
from parity.errors import UsageError
from parity.io.progress import Progress
from parity.layout import VECTOR
from parity.tasks.options import Options, PathLike, as_list
from parity.tasks.plan import Plan
from parity.tasks.settings import Settings
from parity.tasks.spec import BackendLike, backends, read_spec, references

Activations = str | Sequence[str] | None

_MAX_LENGTH = 1 << 24  # of the vector of copies that `evaluate` runs
# The options that `record` takes, and those that `audit` does not.
_OF_A_RECORDING = {"dtype", "direction", "inputs", "timeout", "arrays", "device", "progress"}
_OF_A_RECORDING |= {"reference", "kwargs", "hold", "assume", "quick"}
_NOT_OF_AN_AUDIT = {"dtype", "out_dtype", "direction", "conditions", "large", "repro"}


def check(
    backend: BackendLike | Sequence[BackendLike],
    activation: Activations = None,
    *,
    grad: Function | None = None,
    second: Function | None = None,
    suggest: bool = False,
    **options: Unpack[Options],
) -> Results:
    """Grade a backend, or a list of them, against the truth.

    A backend is a name as on the command line, or a function of a numpy array, whose gradient is
    `grad(x, y, dy)`. Without `activation`, the whole catalogue is graded. With `suggest`, the
    results have the tightest simple contract that each backend keeps.
    """
    from parity.commands import check as checking

    plan = Plan(_backend_list(backend, grad, second), activation, **options)
    return checking.check(plan, suggest=suggest)


def compare(
    first: BackendLike,
    second: BackendLike,
    activation: Activations = None,
    **options: Unpack[Options],
) -> Results:
    """Find where two backends differ, and which is to blame. A pair (f, g) gives f a gradient."""
    from parity.commands import check as checking

    return checking.compare(Plan([first, second], activation, **options))


def sweep(
    backend: BackendLike | Sequence[BackendLike],
    activation: Activations = None,
    *,
    grad: Function | None = None,
    second: Function | None = None,
    resume: PathLike | None = None,
    scheduler: str | None = None,
    **options: Unpack[Options],
) -> Results:
    """As `check`, but on every value of the type, or every one in `range`. float64 is sampled.

    `resume` names a checkpoint, and `scheduler` a Dask scheduler's address. A function passed from
    Python is called in this thread alone; a named backend runs on `jobs` cores, by default all.
    """
    specs = list(map(read_spec, _backend_list(backend, grad, second)))
    if all(spec.backend.catalogued and not spec.store for spec in specs) and not activation:
        elementwise = frozenset(op.instance() for op in registry.elementwise().values())
        specs = [replace(spec, instances=elementwise) for spec in specs]
    from parity.commands.sweep import require_live, sweep

    require_live(specs, options)
    plan = Plan(specs, activation, **options)
    plan.require_plain_types("a sweep")
    return sweep(plan, resume, scheduler)


def record(
    backend: BackendLike,
    path: PathLike,
    activation: Activations = None,
    *,
    grad: Function | None = None,
    second: Function | None = None,
    **options: Unpack[Options],
) -> dict[CellKey, str]:
    """Save a backend's outputs to a file, which can then stand wherever a backend does.

    Returns each cell's status: `recorded`, `unsupported` or `error`.
    """
    from parity.commands.record import record

    if others := sorted(options.keys() - _OF_A_RECORDING):
        raise UsageError(f"a recording is not graded, so record takes no {others[0]}")
    plan = Plan(_backend_list(backend, grad, second), activation, **options)
    plan.require_plain_types("a recording")
    if len(plan.specs) != 1:
        raise UsageError("a recording holds one backend")
    outcomes = record(plan, Path(path))
    return {cell: outcome.status or "recorded" for cell, outcome in outcomes.items()}


def audit(
    model: PathLike,
    backend: BackendLike | Sequence[BackendLike] = (),
    activation: Activations = None,
    *,
    batch_size: int | None = None,
    max_change: float | str | None = None,
    **options: Unpack[Options],
) -> Results:
    """Grade backends on the values that reach an ONNX model's activations, and show the effect.

    `inputs` is a file, a folder of them, or arrays by name. Without it, inputs are made up. The
    effect decides. A finding fails for its grade only if `fail_on` or a baseline is given.
    """
    from parity.commands.audit import audit

    run_options: Any = {name: value for name, value in options.items() if value is not None}
    if refused := sorted(run_options.keys() & _NOT_OF_AN_AUDIT):
        raise UsageError(
            f"a model is run forward in its own types, so its audit takes no {refused[0]}"
        )
    chosen = _backend_list(backend)
    if not chosen:
        chosen = [name for name, kind in backends().items() if kind.runs_models]
    names = [activation] if isinstance(activation, str) else list(activation or ())
    inputs = run_options.pop("inputs", None)
    run_options["direction"] = "forward"
    with Progress("reading the model", shown=run_options.pop("progress", False)) as progress:
        path, rows, limit = Path(model), _read_batch_size(batch_size), _read_max_change(max_change)
        return audit(path, chosen, names, inputs, rows, limit, run_options, progress)


def blame(
    model: PathLike | Callable[..., Any],
    other: PathLike | None = None,
    inputs: Any = None,
    *,
    backend: str | Sequence[str] = (),
    dtype: object = None,
    max_change: float | str | None = None,
    batch_size: int | None = None,
    steps: bool = False,
    timeout: float = 600,
    jobs: int | None = None,
    progress: bool = False,
) -> Blame:
    """Find the node that makes two runs of a model differ: of two files, or on two backends.

    The first is the reference. It may be a PyTorch module, and `other` its export. With `dtype`,
    the second run is rounded to that 16-bit type. `steps` asks for the error along the graph even
    if the outputs agree.
    """
    from parity.commands.blame import BlameOptions, Inquiry

    names, narrow = as_list(backend), _read_narrow_format(dtype)
    if len(names) > 2:
        raise UsageError("blame takes at most two backends: the reference's, and the tested one")
    Settings.parse({"timeout": timeout, "jobs": jobs})  # This refuses either if it is invalid.
    limit, rows = _read_max_change(max_change), _read_batch_size(batch_size)
    terms = BlameOptions(names, inputs, narrow, limit, rows, timeout, jobs, steps)
    with Progress("reading", shown=progress) as shown, Inquiry(terms, shown) as inquiry:
        if not callable(model):
            return inquiry.of_files(Path(model), None if other is None else Path(other))
        if other is None or inputs is None or narrow or len(names) > 1:
            raise UsageError("a module takes its export and its inputs, one backend and no dtype")
        return inquiry.of_module(model, Path(other))


def _read_narrow_format(dtype: object) -> Format | None:
    """The 16-bit format that blame rounds its second run to. float32 asks for no rounding."""
    if dtype is None:
        return None
    fmt = find_float(dtype, "blame")
    if fmt.bits == 64:
        raise UsageError("blame's type is float16 or bfloat16, not float64")
    return fmt if fmt.bits == 16 else None


def _read_max_change(max_change: float | str | None) -> float | None:
    if max_change is None:
        return None
    limit = float(read_number(str(max_change)))
    if not 0 <= limit < math.inf:
        raise UsageError(f"max_change is a share of an output's size, 0 or more, not {max_change}")
    return limit


def _read_batch_size(batch_size: int | None) -> int | None:
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise UsageError(f"the batch size is a number of rows, 1 or more, not {batch_size!r}")
    return batch_size


def assert_accurate(
    backend: BackendLike,
    activation: Activations = None,
    *,
    grad: Function | None = None,
    second: Function | None = None,
    **options: Unpack[Options],
) -> Results:
    """Raise AssertionError, with the report, unless everything asked for is graded and passes.

    A backend without gradients is graded forward only, unless `direction` asks for them.
    """
    __tracebackhide__ = True  # for pytest
    results = check(backend, activation, grad=grad, second=second, **options)
    if not results.passed:
        raise AssertionError(registry.load("reports", "terminal")(results))
    owed_directions = ("forward", *as_list(options.get("direction")))
    for result in results.results:
        if result.cell.direction in owed_directions and not result.graded:
            raise AssertionError(f"{result.cell} was not graded: {result.reason}")
    return results


def evaluate(
    activation: str,
    numbers: Sequence[str],
    names: Sequence[str] = (),
    length: int = VECTOR,
    **options: Unpack[Options],
) -> Results:
    """Grade single inputs, each run as a vector of `length` copies; or one row of softmax.

    `names` are the backends, by default the built-in reference.
    """
    from parity.commands.evaluate import evaluate

    if not 1 <= length <= _MAX_LENGTH:
        raise UsageError(f"the length must be from 1 to {_MAX_LENGTH:,}")
    names = names or references()
    return evaluate(Plan(names, activation, **options), numbers, length)


def _backend_list(
    backend: BackendLike | Sequence[BackendLike],
    grad: Function | None = None,
    second: Function | None = None,
) -> list[BackendLike]:
    """One backend or several, as a list. A function and its derivatives make one backend."""
    if grad is not None or second is not None:
        if not callable(backend):
            raise UsageError(
                "grad= and second= go with one function; a file takes 'file.py:f,grad=g'"
            )
        return [(backend, grad, second)]
    is_pair = isinstance(backend, tuple) and len(backend) == 2 and callable(backend[0])
    if isinstance(backend, list | tuple) and not is_pair:
        return list(backend)  # type: ignore[arg-type]
    return [backend]  # type: ignore[list-item]
