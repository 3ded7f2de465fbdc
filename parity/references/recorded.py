"""A fused kernel whose answers come from a recording."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.core.outcome import FAILED, REFUSED, UNSUPPORTED, Outcome
from parity.core.sample import Sample
from parity.errors import UsageError
from parity.recordings.recording import Recording
from parity.recordings.samples import NOT_RECORDED, RecordedSample
from parity.runners.runner import Runner

from .cells import FusedCell
from .kernel import Answer, FusedKernel
from .layouts import MODES, under
from .messages import REAL_SIZE, FusedSample, TrueValues
from .plan import EXAMPLE
from .reference import Reference
from .tiling import Tiling
from .values import change_in
from .variations import PlannedCall

_IN_TRAINING = "-training"


class RecordedKernel(FusedKernel):
    def __init__(
        self, runner: Runner, recording: Recording, cells: Sequence[FusedCell], reference: Reference
    ) -> None:
        super().__init__(runner, reference.interface)
        self._recording, self._cells = recording, cells
        self._example, self._real_size = reference.example, reference.opened.real_size

    def calls(self) -> list[str]:
        """The names of the samples that it holds, the example's first."""
        names = (name for cell in self._cells for name in self._recording.cases(cell.key))
        return list(dict.fromkeys([EXAMPLE, *(n for n in names if not n.endswith(_IN_TRAINING))]))

    def call(self, name: str) -> PlannedCall:
        """With the inputs that were recorded under that name."""
        cases = [
            case for cell in self._cells if (case := self._recording.cases(cell.key).get(name))
        ]
        if not cases:
            return PlannedCall(self._example, is_first=True)
        with self._recording.reading():  # A gradient's case may alone have the cotangents.
            sample = self._sample(cases[-1])
        return PlannedCall(sample, is_first=not sample.change)

    def answers(self, sample: FusedSample, truth: TrueValues) -> list[Answer]:
        with self._recording.reading():
            return [answer for cell in self._cells for answer in self._in_cell(cell, sample)]

    def _in_cell(self, cell: FusedCell, sample: FusedSample) -> Iterator[Answer]:
        ran, cases = self._recording.outcome(cell.key), self._recording.cases(cell.key)
        case = cases.get(sample.name)
        if ran.status:
            yield Answer(sample, ran, dict.fromkeys(cell.results, ran))
        elif case is not None and not self._has_the_inputs(case, sample):
            missing = replace(NOT_RECORDED, provenance=ran.provenance, ending=REFUSED)
            yield Answer(sample, missing, dict.fromkeys(cell.results, missing))
        elif case is not None:
            yield self._answer(case, cell, sample, ran)
            if in_training := cases.get(sample.name + _IN_TRAINING):
                variant = under(sample, "training", "mode", MODES["training"])
                yield self._answer(in_training, cell, variant, ran)

    def _answer(
        self, case: RecordedSample, cell: FusedCell, sample: FusedSample, ran: Outcome
    ) -> Answer:
        names = case.results or self._results_of_an_older_recording(cell)
        if not set(names) <= set(cell.results):
            raise UsageError(f"{self.runner.text} holds {', '.join(names)}, of another reference")
        shapes = {name: sample.outputs[name] for name in names}
        outcome = replace(case.outcome(replace(sample, outputs=shapes)), provenance=ran.provenance)
        if outcome.status:
            ending = REFUSED if outcome.status == UNSUPPORTED else FAILED
            outcome = replace(outcome, ending=ending)
            return Answer(sample, outcome, dict.fromkeys(names, outcome))
        mode = "inference" if cell.direction == "forward" and not sample.when else "training"
        return Answer(replace(sample, mode=mode), outcome, {})

    def _results_of_an_older_recording(self, cell: FusedCell) -> list[str]:
        """It does not name them, and holds a written input only if that was not also returned."""
        interface = self.interface
        unheld = interface.written.keys() - set(interface.unreturned)
        return [name for name in cell.results if name not in unheld]

    def _sample(self, case: RecordedSample) -> FusedSample:
        stored, interface, example = case.stored_sample(), self.interface, self._example
        inputs = [name for name in interface.dtypes if name not in interface.cotangents]
        if interface.is_a_closure:  # An older recording does not hold what that closes over.
            weights = {name: example.tensors[name] for name in interface.state}
            stored = replace(stored, tensors=weights | dict(stored.tensors))
        for name in inputs:
            if (
                name not in stored.tensors
                or stored.tensors[name].dtype != example.tensors[name].dtype
            ):
                raise UsageError(f"{self.runner.text} was recorded with another {name}, or none")
        tensors = {name: stored.tensors[name] for name in inputs}
        cotangents = (array for name, array in stored.tensors.items() if name not in inputs)
        tensors |= dict(zip(interface.cotangents, cotangents, strict=False))
        layouts = stored.layouts or {
            name: layout
            for name, layout in example.layouts.items()
            if layout.shape == tensors[name].shape
        }
        return FusedSample(
            stored.name,
            stored.about,
            tensors,
            {name: stored.params[name] for name in example.params},
            layouts=layouts,
            sizes=case.sizes,
            change=change_in(stored.name),
            moved=next((name for name in example.params if f"{name}-moved" in stored.name), ""),
            tiling=self._tiling_for(stored),
        )

    def _tiling_for(self, stored: Sample) -> Tiling | None:
        if stored.name != REAL_SIZE:
            return None
        real = self._real_size
        if real is None or any(x.shape != real.tensors[k].shape for k, x in stored.tensors.items()):
            raise UsageError(f"{self.runner.text} was recorded with an example of another size")
        return real.tiling

    def _has_the_inputs(self, case: RecordedSample, sample: FusedSample) -> bool:
        """Another recording may have other values under the same name."""
        held = self._sample(case)
        return held.params == sample.params and all(
            array.shape == sample.tensors[name].shape
            and array.tobytes() == sample.tensors[name].tobytes()
            for name, array in held.tensors.items()
        )
