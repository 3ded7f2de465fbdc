"""The runs behind `parity model`.

Each batch goes through the model in three ways. The exact run has a correctly rounded function at
each place (an activation, a softmax or a norm), and notes what arrives there. Each backend's run
has that backend's kernels at the places. The whole runs leave the file to a runtime. An effect is
how far the outputs of a run are from those of the exact run.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.backend import Array
from parity.core.results import CellKey, Effect, Result, Use
from parity.engine.session import Session
from parity.io.progress import Progress
from parity.runners.heap import trim_heap
from parity.runners.models import as_array
from parity.tasks.plan import Plan
from parity.tasks.spec import read_spec

from . import graphs
from .arrivals import Arrivals
from .feeds import Feeds
from .groups import Group
from .hosted import Host, Tensors, runs_models
from .loading import Model
from .recognising import Site
from .runtime import Optimised
from .staging import Staged, StandIn, is_random
from .stand_ins import KernelStandIn, correctly_rounded
from .verdict import OutputEffects, Ties, undefined
from .whole_runs import WholeRuns


class ModelAuditor:
    """Takes a model's batches through all the runs, and then tells what they showed."""

    def __init__(self, model: Model, places: Sequence[Group], plan: Plan, session: Session) -> None:
        self._model, self._places = model, places
        self.batches = 0
        self._arrivals = Arrivals(model, places, plan, session)
        self._optimised = Optimised(model)
        self._staged = Staged(model, model.proto.graph, places)
        self._kernels = {
            KernelStandIn(runner, self._arrivals): OutputEffects(runner.text)
            for runner in session.runners
        }
        self._undefined_outputs: dict[str, None] = {}

        def start_ort() -> Host:
            return Host.started(read_spec("ort"), session, plan.timeout)

        hosts = [
            Host(spec, runner, session, plan.timeout)
            for spec, runner in session.started
            if runs_models(spec)
        ]
        self._ties = Ties(model, start_ort, model.fmt)
        self._wholes = WholeRuns(model, hosts or [start_ort()])

    def run(self, feeds: Feeds, progress: Progress) -> None:
        """Runs every batch in each way."""
        for batch in feeds.taken_by(self._wholes.run_first):
            progress.doing = f"batch {self.batches + 1:,}"
            with feeds.suspected():
                whole_outputs = self._wholes.run_all(batch)
            self._compare(batch, whole_outputs)
            self.batches += 1
            trim_heap()

    def results(self) -> tuple[list[Result], list[Result]]:
        """The backends' grades on the model's values, and those on the golden inputs."""
        return self._arrivals.results()

    @property
    def gaps(self) -> set[CellKey]:
        """The cells of the model that the contract says nothing of."""
        return self._arrivals.gaps

    def effects(self) -> Iterator[Effect]:
        """The effect of each run on each output.

        A backend that never stood in has no effect to show, which is not an effect of 0.
        """
        for kernel, effects in self._kernels.items():
            if kernel.has_stood_in:
                yield from effects.totals
        for effects in self._wholes.effects.values():
            yield from effects.totals

    def uses(self) -> Iterator[Use]:
        """For each place: its nodes, the operators that run for them, and what was graded."""
        for place in self._places:
            use = Use(
                place.instance.name,
                place.name,
                tuple(node.name for node in place.nodes),
                tuple(node.op_type for node in place.nodes),
                self._optimised.operators(place.nodes, place.start),
            )
            if isinstance(place, Site):
                use = replace(use, off=place.off, cure=place.cure)
            yield self._arrivals.with_values(use, place)

    def unmeasured(self) -> Iterator[str]:
        """In words, what the effects leave out.

        A backend that ran the whole model needs no kernel for each activation.
        """
        for kernel in self._kernels:
            if kernel.lacking and kernel.backend not in self._wholes.backends:
                lacking = ", ".join(kernel.lacking)
                yield f"{kernel.backend} did not run {lacking} (-a chooses the activations)"
        if names := ", ".join(self._undefined_outputs):
            yield f"{names} holds NaN or inf, even with correctly rounded activations"

    def remarks(self) -> Iterator[str]:
        yield from self._wholes.remarks
        yield from self._arrivals.remarks()
        every_graph = graphs.every_graph(self._model.proto.graph)
        if any(is_random(node) for graph in every_graph for node in graph.node):
            yield "the model draws random numbers, so each effect includes its own noise"

    def _compare(self, batch: Tensors, whole_outputs: Sequence[Tensors]) -> None:
        """Makes the exact run and each backend's, and adds this batch to all the effects."""
        exact = self._outputs(batch, self._noted_and_exact)
        self._undefined_outputs |= dict.fromkeys(undefined(exact))
        for effects, outputs in zip(self._wholes.effects.values(), whole_outputs, strict=True):
            effects.add(batch, exact, outputs, self._ties.among)
        for kernel, effects in self._kernels.items():
            effects.add(batch, exact, self._outputs(batch, kernel), self._ties.among)

    def _outputs(self, batch: Tensors, stand_in: StandIn) -> Tensors:
        names = graphs.outputs(self._model.proto.graph)
        return dict(zip(names, map(as_array, self._staged.run(batch, stand_in)), strict=True))

    def _noted_and_exact(self, place: Group, x: Array) -> Array:
        self._arrivals.add(place, x)
        return correctly_rounded(place, x, self._arrivals.rows)
