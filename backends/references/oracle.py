"""Answers each request about a reference, and keeps the programs that it has traced."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, singledispatchmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity.backend import Array
from parity.references import messages, mistake_messages
from parity.references.messages import SIGMAS, WITH_NAN, FusedSample, Rejected, Traced
from parity.runners.heap import trim_heap

from . import dependence
from .arrays import as_arrays, inputs_of, tensor_of
from .closures import integers_read_by
from .example import ExampleSource, NamedCall, positional_names
from .failures import Rejection, users_code
from .limits import within_range
from .mistaken import MistakenRuns, ignored_number
from .noise import Reruns
from .opening import SizedExample
from .rounding import float_type
from .ties import chosen_by_order
from .tracer import TracedCall, Tracer
from .truth import Execute, exactly

_MOST_RECORDINGS = 48  # A plan has fewer shapes, so each is traced once.
_FEWEST_RUNS_FOR_TIES = 8  # Fewer say too little of how far a decision's input may be off.


class Oracle:
    """`example` is the user's function or values. It is None if they come with the first request,
    or from the reference's file. `keywords` are added to each call."""

    def __init__(self, reference: Any, example: Any, keywords: Mapping[str, Any]) -> None:
        self._reference, self._source, self._keywords = reference, example, keywords
        self._recordings: dict[object, TracedCall] = {}
        self._latest_reruns: tuple[object, Reruns] | None = None
        self._latest_mistaken: tuple[object, MistakenRuns] | None = None

    def answer(self, request: object) -> object:
        try:
            return self._answer(request)
        except Rejection as rejection:
            return Rejected(str(rejection), bool(rejection.excess))

    @singledispatchmethod
    def _answer(self, request: object) -> object:
        raise TypeError(f"{type(request).__name__} is no request")

    @_answer.register
    def _open(self, request: messages.Open) -> messages.Opened:
        self._recordings, self._latest_reruns, self._latest_mistaken = {}, None, None
        values = self._in_order(request) if request.tensors else self._source
        source = ExampleSource(values, self._reference, self._keywords, request.dtype)

        def tracer_for(call: NamedCall) -> Tracer:
            return Tracer(self._reference, call, request.wants_gradients, request.returned_types)

        self._example = example = SizedExample(source, request.holds, tracer_for)
        recording, real_size = example.opened()
        self._tracer, self._interface = example.tracer, recording.interface
        self._examples_params = recording.sample.params
        self._real_size = real_size and replace(
            real_size, sample=replace(real_size.sample, tensors={})
        )
        return messages.Opened(
            replace(self._interface, overwritten=self._overwritten(recording)),
            self._kept(recording),
            real_size.sample if real_size else None,
            example.sizes,
            example.ranges,
            example.size_names,
            integers_read_by(self._reference) if source.task is None else {},
        )

    @_answer.register
    def _close(self, request: messages.Close) -> None:
        self._recordings, self._latest_reruns, self._real_size = {}, None, None
        for held in ("_example", "_tracer"):
            vars(self).pop(held, None)

    @_answer.register
    def _at_sizes(self, request: messages.AtSizes) -> Traced:
        return self._like_the_example(self._example.at(request.sizes))

    @_answer.register
    def _trace(self, request: messages.Trace) -> Traced:
        return self._like_the_example(self._tracer.record(request.sample))

    @_answer.register
    def _find_truth(self, request: messages.FindTruth) -> messages.TrueValues | None:
        sample = request.sample
        if (recording := self._recording_of(sample)) is None:
            return None
        if sample.change == WITH_NAN:
            return self._truth_beside_nan(recording, sample)
        inputs = self._inputs(sample)
        results, met = self._tracer.guarded(sample, lambda: recording.program.truth(inputs))
        if sample.tiling:  # The kernel is about to need the memory.
            trim_heap()
        return messages.TrueValues(
            _at_its_size(sample, results), met.masked, met.multiplies_infinity, met.saturates
        )

    @_answer.register
    def _find_unused(self, request: messages.FindUnused) -> dict[str, Array]:
        interface, sample = self._interface, request.sample
        counted = {name: interface.written.get(name) for name in self._forward_results}
        unused = dependence.unused_places(
            self._traced(sample).program, self._inputs(sample), counted
        )
        return {name: places.numpy() for name, places in unused.items()}

    @_answer.register
    def _rerun(self, request: messages.Rerun) -> messages.Spread:
        return self._tracer.guarded(request.sample, lambda: self._spread(request))

    @_answer.register
    def _run_in_range(self, request: messages.RunInRange) -> messages.ResultValues:
        has_float64 = self._traced(request.sample).program.has_float64
        widest = torch.float32 if request.is_extreme and not has_float64 else torch.float64
        return self._run(request.sample, partial(within_range, widest=widest))

    @_answer.register
    def _list_mistakes(
        self, request: mistake_messages.ListMistakes
    ) -> mistake_messages.PossibleMistakes:
        sample = request.sample
        runs = self._mistaken_runs(sample, request.results)
        mistakes = runs.mistakes()
        if sample.moved in self._examples_params:
            mistakes.insert(0, ignored_number(sample.moved, self._examples_params[sample.moved]))
        return mistake_messages.PossibleMistakes(mistakes, runs.cost)

    @_answer.register
    def _make_mistakes(
        self, request: mistake_messages.MakeMistakes
    ) -> mistake_messages.Predictions:
        sample, names = request.sample, request.results
        runs = self._mistaken_runs(sample, names)

        def predicted(mistake: mistake_messages.TapeMistake) -> dict[str, Array] | None:
            if mistake.kind != messages.IGNORED_NUMBER:
                results = runs.results_with(mistake)
            else:
                results = self._with_the_examples(mistake.site, sample, names)
            return None if results is None else _at_its_size(sample, results)

        return mistake_messages.Predictions(list(map(predicted, request.mistakes)), runs.cost)

    @_answer.register
    def _run_as_written(self, request: messages.RunAsWritten) -> messages.ResultValues:
        def run() -> dict[str, Tensor]:
            return self._tracer.as_written(self._interface, request.sample)

        return messages.ResultValues(_at_its_size(request.sample, users_code("the reference", run)))

    def _mistaken_runs(self, sample: FusedSample, results: Sequence[str]) -> MistakenRuns:
        """The latest are kept, since a search asks about one call many times."""
        key = self._key(sample, with_floats=True), tuple(results)
        if self._latest_mistaken is None or self._latest_mistaken[0] != key:
            program, inputs = self._traced(sample).program, self._inputs(sample)
            self._latest_mistaken = key, MistakenRuns(program, self._interface, inputs, results)
        return self._latest_mistaken[1]

    def _with_the_examples(
        self, number: str, sample: FusedSample, results: Sequence[str]
    ) -> dict[str, Tensor] | None:
        """The truth with the example's value of a plain number. None if that is not taken."""
        sample = replace(sample, params={**sample.params, number: self._examples_params[number]})
        try:
            truth = self._traced(sample).program.run(self._inputs(sample), exactly)
        except Rejection:
            return None
        return {name: truth[name] for name in results} if truth.keys() >= set(results) else None

    def _run(self, sample: FusedSample, execute: Execute) -> messages.ResultValues:
        program, inputs = self._traced(sample).program, self._inputs(sample)
        results = self._tracer.guarded(sample, lambda: program.run(inputs, execute))
        return messages.ResultValues(_at_its_size(sample, results))

    def _spread(self, request: messages.Rerun) -> messages.Spread:
        sample, runs = request.sample, request.runs
        recording, inputs = self._traced(sample), self._inputs(sample)
        program, key = recording.program, (self._key(sample, with_floats=True), request.as_good_as)
        if self._latest_reruns is None or self._latest_reruns[0] != key:
            as_good_as = float_type(request.as_good_as) if request.as_good_as else None
            self._latest_reruns = key, Reruns(program, inputs, as_good_as)
        reruns = self._latest_reruns[1]
        deviations = _at_its_size(sample, reruns.deviations(runs))
        if sample.tiling:
            for name, truth in _at_its_size(sample, reruns.truth).items():
                lost = _lost_in_a_sum(truth, sample.tiling.terms(name), program.has_float64)
                deviations[name] = deviations[name] + lost / SIGMAS
        spread = messages.Spread(deviations, {}, {}, {}, reruns.is_coarse)
        if not reruns.decisions or runs < _FEWEST_RUNS_FOR_TIES:
            return spread
        flips = reruns.decisions.flips(program, inputs, reruns.truth, runs // 2 - 2)
        chosen = chosen_by_order(program)
        return replace(
            spread,
            flips=_at_its_size(sample, flips.largest),
            packed=flips.packed,
            choices={k: ends for k, ends in flips.extremes.items() if program.results[k] in chosen},
            rankings={
                k: reruns.decisions.ranking(source) for k, source in recording.ranked.items()
            },
        )

    def _in_order(self, request: messages.Open) -> list[Tensor]:
        """A file's tensors, in the order of the reference's arguments if they have those names."""
        names = positional_names(self._reference)[: len(request.tensors)]
        names = names if set(names) == request.tensors.keys() else list(request.tensors)
        return [tensor_of(request.tensors[name], request.dtypes[name], None) for name in names]

    @property
    def _forward_results(self) -> list[str]:
        return [name for name in self._interface.results if name not in self._interface.gradients]

    def _overwritten(self, example: TracedCall) -> tuple[str, ...]:
        interface, inputs = self._interface, self._inputs(example.sample)
        written = (name for name in interface.written.values() if name not in interface.state)
        return tuple(n for n in written if dependence.is_overwritten(example.program, inputs, n))

    def _truth_beside_nan(self, recording: TracedCall, sample: FusedSample) -> messages.TrueValues:
        """Indices stay as they are, since an order among NaNs is a tie and has its own rule."""
        inputs = self._inputs(sample)
        try:
            results, met = recording.program.truth(inputs)
            near_nan = dependence.rows_near_nan(recording.program, inputs)
        except (RuntimeError, IndexError) as error:  # A NaN has become an index, or set a shape.
            raise Rejection(f"the reference takes no NaN: {error}") from None
        truth = as_arrays(results)
        returned = self._interface.returned or self._forward_results
        passes_nan_on = any(np.isnan(truth[name]).any() for name in returned)
        for name in truth.keys() - recording.ranked.keys():
            truth[name] = np.where(near_nan[name].numpy(), np.nan, truth[name])
        return messages.TrueValues(truth, met.masked, False, met.saturates, passes_nan_on)

    def _like_the_example(self, recording: TracedCall) -> Traced:
        """Keeps another sample's recording, which must have the example's results."""
        if recording.interface != self._interface:
            raise Rejection("the reference gives other results than on the example")
        return self._kept(recording)

    def _kept(self, recording: TracedCall) -> Traced:
        sample = recording.sample
        key = self._key(sample, with_floats=recording.follows_values)
        self._recordings[key] = replace(recording, sample=replace(sample, tensors={}))
        if len(self._recordings) > _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        return Traced(sample, recording.program.cost, recording.free_integers)

    def _recording_of(self, sample: FusedSample) -> TracedCall | None:
        if sample.tiling:
            return self._real_size
        for with_floats in (False, True):
            if recording := self._recordings.get(self._key(sample, with_floats=with_floats)):
                return recording
        return None

    def _traced(self, sample: FusedSample) -> TracedCall:
        """Of a sample that was traced before, though its recording may have been dropped since."""
        return self._recording_of(sample) or self._tracer.record(sample)

    def _key(self, sample: FusedSample, *, with_floats: bool) -> object:
        """All that a tape depends on."""
        digest = hashlib.sha1(usedforsecurity=False)
        for name, array in sample.tensors.items():
            if with_floats or "float" not in self._interface.dtypes[name]:
                digest.update(array.tobytes())
        shapes = tuple(array.shape for array in sample.tensors.values())
        return shapes, tuple(sample.layouts.items()), repr(sample.params), digest.digest()

    def _inputs(self, sample: FusedSample) -> dict[str, Tensor]:
        return inputs_of(self._interface, sample)


def _at_its_size(sample: FusedSample, results: Mapping[str, Tensor]) -> dict[str, Array]:
    """The results as arrays. If the sample is copied to the real size, as they are there."""
    arrays = as_arrays(results)
    factors = sample.tiling.factors if sample.tiling else {}
    return {k: np.asarray(y * factors[k]) if factors else y for k, y in arrays.items()}


def _lost_in_a_sum(truth: Array, terms: int, has_float64: bool) -> Array:
    """What a result may lose that is summed over so many copies, beyond what its slices lose.

    `noise` allows sqrt(n) / 4 spacings of the terms' sizes, which is n / 4 of a sum that cancels.
    """
    finite = truth[np.isfinite(truth)]
    typical = np.sqrt(np.mean(finite * finite)) if finite.size else 0.0
    eps = np.finfo(np.float64 if has_float64 else np.float32).eps
    sizes: Array = np.maximum(np.abs(np.nan_to_num(truth, posinf=0, neginf=0)), typical)
    return (terms - 1) / 4 * float(eps) * sizes
