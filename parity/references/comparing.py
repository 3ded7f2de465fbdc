"""Sets the answers to one sample beside what is expected of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.backend import Array
from parity.core.contract import Contract
from parity.core.format import Floats
from parity.core.grades import Symptom
from parity.core.outcome import CRASHED, Outcome
from parity.core.rule import Rule
from parity.grading.screen import Screened

from .allowance import Allowance, ResultBound, floor_of, input_sizes, typical_size
from .blindness import Blindness
from .calling import Called
from .cells import format_of
from .expected import ByReference, Cleared
from .kernel import Answer
from .layouts import MODES
from .messages import WITH_NAN, FusedSample, Interface, TrueValues
from .plan import EXAMPLE
from .reference import Reference

ResultKey = tuple[str, str, str]
"""A case, a tensor, and `input` if that stands for an input that was altered."""


@dataclass(frozen=True)
class Compared:
    """One result of one call."""

    expected: ByReference
    got: Floats
    cleared: Cleared | None
    """None if some output is beyond the allowance."""
    is_echo: bool = False
    """An earlier call of the same sample gave the same bits."""
    is_thorough: bool = False
    """It has its whole allowance."""
    symptom: Symptom = Symptom.NONE
    """Of a call that is at fault as a whole."""

    @property
    def key(self) -> ResultKey:
        """The same for two kernels' results of one call."""
        sample = self.expected.sample
        return sample.name, self.expected.name, sample.when if sample.when == "input" else ""

    @property
    def shows_its_margin(self) -> bool:
        """Whether the share of its allowance that it used says how close it came to failing.

        Where hard values leave places open it does not, since any error would pass there.
        """
        if self.cleared is None or not self.cleared.is_measured or not self.got.size:
            return False
        has_open_places = bool(self.expected.sample.change) and self.expected.is_open.any()
        return self.is_thorough and not has_open_places

    def screened(self) -> Screened:
        return Screened(self.expected, self.got, self.symptom)


class Comparing:
    """`rules` has the rule of each result that is graded."""

    def __init__(self, reference: Reference, rules: Mapping[str, Rule]) -> None:
        self.reference, self._interface, self._rules = reference, reference.interface, rules
        self._usual_sizes: dict[str, float] = {}
        self.blindness = Blindness(reference.interface)

    def compared(self, called: Called) -> list[list[Compared]]:
        """For each kernel. Raises NotTaken if the reference itself does not take the sample."""
        is_example = called.sample.name == EXAMPLE
        if is_example:
            self._usual_sizes = {k: typical_size(y) for k, y in called.truth.results.items()}
            self._usual_sizes |= input_sizes(self._interface, called.sample)
        allowance = self._allowance(called.sample, called.truth)
        if is_example or any(map(self.blindness.is_in_doubt, self._rules)):
            allowance.complete()
        outputs = [self._distinct_outputs(answers, called.truth) for answers in called.answers]
        distinct = {id(got): (name, got) for each in outputs for _, name, got in each}
        cleared = self._settled(allowance, distinct)
        for name in self._rules:
            expected = self._expected(called.sample, name, allowance.bounds[name])
            if is_example:
                self.blindness.add_example(expected)
            elif all(name in {result for _, result, _ in each} for each in outputs):
                self.blindness.add(expected)  # A call that was refused could not have failed.
        return [list(self._of_one_kernel(each, allowance, cleared)) for each in outputs]

    def alone(self, sample: FusedSample, truth: TrueValues, answer: Answer, name: str) -> Compared:
        """One more call's result, which counts for no verdict."""
        got = self._graded(sample, name, answer.outcome.outputs[name], truth)
        return self._of_outputs(sample, truth, name, got)

    def under(self, contract: Contract, called: Called, result: Compared) -> Compared:
        """The same outputs, as they would be compared under another contract."""
        name, got = result.expected.name, result.got
        other = Comparing(self.reference, {name: replace(self._rules[name], contract=contract)})
        other._usual_sizes = self._usual_sizes
        return other._of_outputs(called.sample, called.truth, name, got)

    def usual_floor(self, name: str) -> float:
        """That of a result on the example."""
        return floor_of(self._rules[name].out, self._usual_sizes[name])

    def failed(self, sample: FusedSample, name: str, truth: Floats, failure: Outcome) -> Compared:
        """A result that the call did not give."""
        symptom = Symptom.CALL_FAILED_CRASH if failure.ending == CRASHED else Symptom.CALL_FAILED
        truth = truth if truth.size else np.zeros(())  # Some output must stand for the call.
        sample = replace(sample, outputs={name: truth.shape})
        bound = ResultBound(truth.ravel(), self._rules[name].out.ulp(truth.ravel()), 0.0)
        got = np.full(bound.truth.size, np.nan)
        return Compared(self._expected(sample, name, bound), got, None, symptom=symptom)

    def altered(self, sample: FusedSample, tensor: str, rule: Rule, *, is_so: bool) -> Compared:
        """Whether the call changed a tensor that it should have left alone, as one output."""
        words = f"first seen in the case '{sample.about}'"
        condition = ", ".join(filter(None, (words, sample.condition)))
        sample = replace(sample, outputs={tensor: ()}, when="input", condition=condition)
        expected = ByReference(
            rule, self._interface, sample, tensor, ResultBound(np.zeros(1), np.ones(1), 0.0)
        )
        symptom = Symptom.INPUT_ALTERED if is_so else Symptom.NONE
        return Compared(expected, np.zeros(1), None, symptom=symptom)

    def _of_outputs(
        self, sample: FusedSample, truth: TrueValues, name: str, got: Floats
    ) -> Compared:
        allowance = self._allowance(sample, truth)
        cleared = self._settled(allowance, {id(got): (name, got)})[id(got)]
        return Compared(self._expected(sample, name, allowance.bounds[name]), got, cleared)

    def _allowance(self, sample: FusedSample, truth: TrueValues) -> Allowance:
        as_good_as = next(iter(self._rules.values())).contract.as_good_as
        return Allowance(self.reference, sample, truth, self._usual_sizes, as_good_as)

    def _graded(self, sample: FusedSample, name: str, bits: Array, truth: TrueValues) -> Floats:
        """A result's outputs, flat. Those near a NaN of the inputs count as that NaN."""
        got = self._rules[name].out.unpack(bits)
        if sample.change == WITH_NAN:
            got = np.where(np.isnan(truth.results[name]), np.nan, got)
        return got.ravel()

    def _distinct_outputs(
        self, answers: Sequence[Answer], truth: TrueValues
    ) -> list[tuple[FusedSample, str, Floats]]:
        """Each call's results. Those with the same bits as an earlier call's are the same array."""
        seen: dict[tuple[str, bytes], Floats] = {}
        outputs = []
        for answer in answers:
            for name, array in answer.outcome.outputs.items():
                if (key := (name, array.tobytes())) not in seen:
                    seen[key] = self._graded(answer.sample, name, array, truth)
                outputs.append((answer.sample, name, seen[key]))
        return outputs

    def _settled(
        self, allowance: Allowance, outputs: Mapping[int, tuple[str, Floats]]
    ) -> dict[int, Cleared | None]:
        """Widens the allowance until it holds these outputs, or can be widened no more."""
        cleared: dict[int, Cleared | None] = dict.fromkeys(outputs)

        def in_doubt() -> list[tuple[ByReference, Floats]]:
            expected: dict[str, ByReference] = {}
            doubts = []
            for key, (name, got) in outputs.items():
                if cleared[key] is None:
                    if name not in expected:
                        expected[name] = self._expected(
                            allowance.sample, name, allowance.bounds[name]
                        )
                    cleared[key] = expected[name].cleared(got)
                    doubts += [(expected[name], got)] if cleared[key] is None else []
            return doubts

        doubts = in_doubt()
        is_finite = all(np.isfinite(got).all() for _, got in doubts)
        for widen in allowance.stages(is_finite=is_finite):
            if doubts:
                widen()
                doubts = in_doubt()
        if any(expected.may_yet_pass(got, allowance.has_ties) for expected, got in doubts):
            allowance.refine()
            in_doubt()
        return cleared

    def _of_one_kernel(
        self,
        outputs: Sequence[tuple[FusedSample, str, Floats]],
        allowance: Allowance,
        cleared: Mapping[int, Cleared | None],
    ) -> Iterator[Compared]:
        """A fault is put down to a condition only if the plain call is free of it."""
        passed_in_training = {
            name
            for sample, name, got in outputs
            if sample.when == "mode" and sample.mode == "training" and cleared[id(got)]
        }
        first_faults: dict[tuple[str, str], FusedSample] = {}  # by result and mode
        names, seen = set(), set()
        for sample, name, got in outputs:
            is_plain, fails = name not in names, cleared[id(got)] is None
            names.add(name)
            if fault := first_faults.get((name, sample.mode)) or first_faults.get((name, "")):
                about = f"{sample.about}; {sample.condition}"
                sample = replace(sample, about=about, when=fault.when, condition=fault.condition)
            elif fails and is_plain and name not in passed_in_training:
                first_faults[name, ""] = sample  # It fails in every mode.
            elif fails and (is_plain or sample.when == "mode"):
                sample = replace(sample, when="mode", condition=MODES[sample.mode])
                first_faults[name, sample.mode] = sample
            expected = self._expected(sample, name, allowance.bounds[name])
            yield Compared(expected, got, cleared[id(got)], id(got) in seen, allowance.is_whole)
            seen.add(id(got))

    def _expected(self, sample: FusedSample, name: str, bound: ResultBound) -> ByReference:
        return ByReference(self._rules[name], self._interface, sample, name, bound)


def first_with_both_nan(called: Called, results: Iterable[Compared]) -> FusedSample | None:
    """The sample of the first result that is NaN where the truth is, though no input is NaN.

    A gradient counts only if the forward pass gave numbers.
    """
    truths = called.truth.results
    for result in results:
        expected = result.expected
        if result.symptom or not (np.isnan(expected.bound.truth) & np.isnan(result.got)).any():
            continue
        interface, tensors = expected.interface, called.sample.tensors
        sources = [
            format_of(dtype).unpack(tensors[name])
            for name, dtype in interface.dtypes.items()
            if "float" in dtype and name not in interface.overwritten
        ]
        if expected.name in interface.gradients:
            sources += [y for name, y in truths.items() if name not in interface.gradients]
        if not any(np.isnan(values).any() for values in sources):
            return expected.sample
    return None


def loses_a_nan(called: Called, answer: Answer, interface: Interface) -> bool:
    """Whether a call gave no NaN, though the reference passes one on from its inputs."""
    outputs = answer.outcome.outputs
    floats = [
        format_of(interface.results[name]).unpack(outputs[name])
        for name in interface.returned or interface.written
        if name in outputs and "float" in interface.results[name]
    ]
    return (
        called.truth.passes_nan_on and bool(floats) and not any(np.isnan(y).any() for y in floats)
    )
