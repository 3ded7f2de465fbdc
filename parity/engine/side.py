"""What has come back from one backend on one cell."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from parity.causes.evidence import thinned
from parity.core.grades import Graded
from parity.core.outcome import Outcome, overall
from parity.core.summary import Summary
from parity.grading.outputs import Outputs
from parity.runners.runner import Runner

from .conditions.effects import Effects
from .conditions.schedule import Run


@dataclass
class Side:
    """Samples go by name. An element-wise op's vectors have none, and so count as one."""

    runner: Runner
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    summaries: dict[str, Summary] = field(default_factory=dict)
    held: dict[str, Outputs] = field(default_factory=dict)
    """Every output of the named samples."""
    thinned: list[Graded] = field(default_factory=list)
    """Of the vectors, which are too long to hold: a few for each bin and symptom, if some fail."""
    probed: dict[str, Outputs] = field(default_factory=dict)
    """The plain outputs of the samples that the conditions are built on."""
    runs: dict[str, Run] = field(default_factory=dict)
    effects: dict[str, Effects] = field(default_factory=dict)

    @property
    def outcome(self) -> Outcome:
        return overall(self.outcomes.values(), given_up=self.runner.has_given_up)

    @property
    def has_altered(self) -> bool:
        """Whether it has spoilt an input under the conditions."""
        return any(outcome.altered for run in self.runs.values() for outcome in run.outcomes)

    def takes(self, name: str) -> bool:
        """One vector without outputs leaves them all ungraded."""
        return name not in self.outcomes or not self.outcomes[name].status

    def note(self, name: str, outcome: Outcome) -> None:
        self.outcomes[name] = replace(outcome, outputs={})

    def add(self, outputs: Outputs) -> Summary:
        name, graded = outputs.reference.sample.name, outputs.graded
        summary, before = Summary.of(graded), self.summaries.get(name)
        self.summaries[name] = before.merge(summary) if before else summary
        if name:
            self.held[name] = outputs
        elif self.summaries[name].failing.size:
            kept = Graded.join([*self.thinned, graded[thinned(graded.x, graded.symptom)]])
            self.thinned = [kept[thinned(kept.x, kept.symptom)] if self.thinned else kept]
        return summary
