"""Calls a kernel on samples, and turns whatever happens into Outcomes. Needs only numpy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Union

import numpy as np

from parity.backend import Unsupported
from parity.core.condition import Condition, Variations
from parity.core.outcome import CRASHED, LOST, Outcome
from parity.core.sample import Sample, Tensors
from parity.core.scope import BROADCAST
from parity.layout import aligned_copy, padded

from .kernel_call import LoadedKernel, guarded_call, large_call

Work = Union[Sequence[Sample], Variations]  # noqa: UP007 (Python 3.9)
"""The calls that a runner is given at a time: some samples, or one under some conditions."""
Report = Callable[[int], None]
"""Is told the index of the sample that is about to run, and now and then that it still does."""

TOO_SLOW = "it is interpreted, which is too slow for that length"

_MAX_INTERPRETED = 1 << 15  # outputs. Triton's interpreter takes milliseconds for each short row.
_MAX_KEPT = 8  # A model goes back and forth between its activations, so a few kernels are kept.


class Ungraded(Exception):
    """An Outcome without outputs, raised. In a sweep, `input_bits` are the inputs under way."""

    def __init__(self, outcome: Outcome, input_bits: range = range(0)) -> None:
        super().__init__(outcome.reason)
        self.outcome, self.input_bits = outcome, input_bits


def execute(loaded: LoadedKernel, work: Work, report: Report = lambda index: None) -> list[Outcome]:
    """An Outcome for each call of `work`. Whatever the kernel raises becomes an Outcome too."""
    outcomes = []
    with np.errstate(all="ignore"):
        try:
            loaded.kernel  # noqa: B018 (This builds it.)
        except (Exception, SystemExit) as error:
            return [loaded.failure(error)] * len(work)
        for index in range(len(work)):
            report(index)
            sample = work[index]
            try:
                if isinstance(work, Variations):
                    outcomes.append(_call_under_condition(loaded, work, index, sample))
                else:
                    outcomes.append(_call_in_parts(loaded, sample, partial(report, index)))
            except (Exception, SystemExit) as error:
                failed = loaded.failure(error)
                outcomes.append(failed)
                if failed.ending == CRASHED:  # The rest would fail for this one's fault.
                    return outcomes + [replace(failed, ending=LOST)] * (len(work) - len(outcomes))
    return outcomes


def _call_under_condition(
    loaded: LoadedKernel, work: Variations, index: int, sample: Sample
) -> Outcome:
    """Calls the kernel on `sample`, which is `work[index]`.

    The Outcome holds only the outputs that differ from the plain call's.
    """
    backend, condition = loaded.backend, work.conditions[index]
    if backend.is_interpreted and sample.size > _MAX_INTERPRETED:
        raise Unsupported(TOO_SLOW)
    if condition.widened and not backend.mixes_types:
        raise Unsupported("it takes one type for all its tensors")
    if _is_exempt(loaded, condition):
        return Outcome()
    backend.interleaves = condition.interleaved
    try:
        if sample.repeats > 1:
            outcome = large_call(loaded, sample)
        else:
            outcome = guarded_call(loaded, sample, sample.tensors, sample.outputs)
    finally:
        backend.interleaves = False
    return outcome.with_outputs(work.changes(index, outcome.flat))


def _is_exempt(loaded: LoadedKernel, condition: Condition) -> bool:
    """Whether this kernel is spared the call, which then counts as changing no output."""
    if "far" in condition.layout and not loaded.backend.takes_far_rows:
        return True  # The call is meant for the other side of a comparison.
    # No caller could ask a kernel to write its results over one another.
    return condition.tag == BROADCAST and loaded.works_in_place


def _call_in_parts(loaded: LoadedKernel, sample: Sample, alive: Callable[[], None]) -> Outcome:
    """Calls the kernel on each part between the sample's cuts, and joins the outputs.

    An output that is state is not joined, but fed to the next part. `alive` follows each call.
    """
    tensors = dict(sample.tensors)
    if sample.padded:
        tensors = {name: padded(array) for name, array in tensors.items()}
    cut_inputs: list[str] = []
    joined_outputs: list[str] = []
    if sample.cuts or sample.padded:
        cut_inputs = [sample.lead] if sample.carried else list(tensors)
        joined_outputs = [name for name in sample.outputs if name not in sample.carried]

    parts = []
    for start, stop in zip((0, *sample.cuts), (*sample.cuts, None)):  # noqa: B905 (Python 3.9)
        inputs, shapes = dict(tensors), dict(sample.outputs)
        for name in cut_inputs:
            inputs[name] = tensors[name][start:stop]
        for name in joined_outputs:
            shapes[name] = (len(inputs[sample.lead]), *shapes[name][1:])
        outcome = guarded_call(loaded, sample, inputs, shapes)
        # A kernel may use the same memory for its next result.
        outputs = {name: array.copy() for name, array in outcome.outputs.items()}
        parts.append(outputs)
        for state, next_input in sample.carried.items():
            tensors[next_input] = outputs[state]
        alive()

    for name in joined_outputs:
        unpadded_length = sample.outputs[name][0]
        outputs[name] = np.concatenate([part[name] for part in parts])[:unpadded_length]
    return outcome.with_outputs(outputs)


def repeat(loaded: LoadedKernel, tensors: Tensors, times: int) -> Outcome:
    """Runs the kernel so many times and does nothing else, for timing."""
    try:
        tensors = {name: aligned_copy(array) for name, array in tensors.items()}
        with np.errstate(all="ignore"):
            for _ in range(times):
                loaded.kernel.run(**tensors, **loaded.call.passed)
    except (Exception, SystemExit) as error:
        return loaded.failure(error)
    return Outcome()


def keep_recent(cache: dict[str, Any], key: str, value: Any) -> None:
    """Stores `value` in a small cache, and drops the oldest entry if that is then too full."""
    cache[key] = value
    if len(cache) > _MAX_KEPT:
        del cache[next(iter(cache))]
