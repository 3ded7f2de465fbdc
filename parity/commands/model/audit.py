"""`parity model`: runs each batch through the model, once exactly and once for each backend."""

from __future__ import annotations

import base64
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity import oracle
from parity.core import registry
from parity.core.cell import Cell
from parity.core.format import FORMATS
from parity.core.results import ERROR, Audit, CellKey, Result, Results, Use
from parity.core.rule import Rule
from parity.engine.examination import Examination
from parity.engine.observer import Terms
from parity.engine.options import Options
from parity.engine.plan import Plan
from parity.engine.run import check_group
from parity.engine.session import Session, outcome_of
from parity.engine.spec import BackendLike, read_spec
from parity.errors import UsageError
from parity.io.progress import Progress
from parity.runners.execute import trim_heap
from parity.runners.models import as_array
from parity.runners.runner import Runner

from . import graphs
from .effects import Effects
from .feeds import Batch, Feeds, names_in
from .groups import Finder, Group
from .hosted import Hosted, runs_models
from .loading import Model, load
from .made_up import made_up
from .reach import Reach
from .recognising import Site, Survey
from .rows import Rows
from .runtime import Untouched
from .signature import expected_inputs
from .staging import Staged, is_random

UNTOUCHED = "the untouched model"


def audit(
    path: Path,
    backends: Sequence[BackendLike],
    names: Sequence[str],
    inputs: Any,
    batch_size: int | None,
    max_change: float | None,
    options: Options,
    progress: Progress,
) -> Results:
    specs = list(map(read_spec, backends))
    if stored := [spec.text for spec in specs if spec.store]:
        raise UsageError(f"{stored[0]} holds only some outputs, and a model needs a live backend")
    model = load(path, names_in(inputs) if inputs is not None else ())
    expected, survey = expected_inputs(model.proto.graph), Survey(model)
    # A user's own kernel is given a softmax or a norm only if -a says so.
    has_groups = bool(names) or all(spec.backend.catalogued for spec in specs)
    found_groups = Finder(model).groups if has_groups else []
    places: list[Any] = _chosen([*survey.sites, *found_groups], names)
    sites = [place for place in places if isinstance(place, Site)]
    rows = Rows(model, [place for place in places if isinstance(place, Group)])
    kinds = list(dict.fromkeys(place.instance.name for place in places))
    if len(kinds) > 1 and (own := [spec.text for spec in specs if not spec.backend.catalogued]):
        raise UsageError(f"say with -a which of {', '.join(kinds)} is {own[0]}")
    any_name = list(registry.elementwise())[:1]
    plan = Plan(specs, kinds or any_name, **{**options, "conditions": False})  # type: ignore[arg-type]

    feeds = Feeds(expected, inputs, batch_size)
    batches: Iterable[Batch] = feeds
    advice = "the model fails on these inputs"
    if inputs is None:
        batches = [made_up(model.proto.graph, expected)]
        advice = f"give --inputs for {'; '.join(map(str, expected[:8]))}, as made-up ones fail"
    with plan.session() as session:
        run = _Run(model, sites, rows, plan, session, strict=max_change is not None)
        for number, batch in enumerate(batches):
            progress.doing = f"batch {number + 1:,}"
            run.add(batch, advice + feeds.cutting)
            trim_heap()
        progress.doing = "naming causes"
        results, saved = run.results()
    grouped = {node.name for group in found_groups for node in group.nodes}
    found = Audit(
        str(path),
        inputs is None and bool(expected),
        run.batches,
        (*map(run.use, sites), *(rows.use(group, run.operators[group]) for group in rows.groups)),
        tuple(one for one in survey.unrecognised if not grouped.issuperset(one.nodes)),
        tuple(effect for own in run.effects if run.batches for effect in own.found),
        max_change,
        max_change is not None and not options.keys() & {"fail_on", "baseline"},
    )
    remarks = [*feeds.remarks, *run.remarks()]
    plan.owed |= {(result.given, result.cell) for result in results if result.cell in run.gaps}
    done = plan.results("model", remarks, results=tuple(results), audit=found, golden=False)
    # The golden inputs' findings are saved too, since other inputs of the model may reach them.
    accepted = plan.baselines.saved(replace(done, results=(*done.results, *saved)), complete=False)
    return replace(done, remarks=accepted.remarks)


def _chosen(sites: Sequence[Site | Group], names: Sequence[str]) -> list[Site | Group]:
    """A name without parameters stands for any."""
    kept = []
    for name in names:
        instance = registry.find_instance(name)
        own = [site for site in sites if site.instance.op is instance.op]
        own = [site for site in own if site.instance == instance or ":" not in name]
        if not own:
            has = ", ".join(dict.fromkeys(site.instance.name for site in sites)) or "none"
            raise UsageError(f"the model has no {instance.name}; its activations are {has}")
        kept += own
    return [site for site in sites if site in kept or not names]


@dataclass
class _Seen:
    """What has reached one site."""

    rule: Rule
    count: int = 0
    low: float = math.nan
    high: float = math.nan


class _Run:
    def __init__(
        self,
        model: Model,
        sites: Sequence[Site],
        rows: Rows,
        plan: Plan,
        session: Session,
        *,
        strict: bool,
    ) -> None:
        """If `strict`, the effect decides, so a backend that cannot run the model is an error."""
        self._model, self._rows, self._plan, self._session = model, rows, plan, session
        self._runners, self._strict = session.runners, strict
        self._untouched: Untouched | None = Untouched(model)
        places: dict[Site | Group, Any] = {site: site.chain for site in sites}
        places |= {group: group for group in rows.groups}
        self.operators = {k: self._untouched.operators(v.nodes, v.start) for k, v in places.items()}
        self._staged = Staged(model, model.proto.graph, sites, also=[g.start for g in rows.groups])
        self._seen: dict[Site, _Seen] = {}
        self._reaches: dict[Rule, Reach] = {}
        self._stood_in: dict[str, dict[str, bool]] = {runner.text: {} for runner in self._runners}
        self._outputs, self.batches = graphs.outputs(model.proto.graph), 0
        self._effects = [Effects(name, self._outputs) for name in self._stood_in]
        self._hosts = {runner.text: runner for spec, runner in session.started if runs_models(spec)}
        self._hosted: dict[str, Hosted] = {}
        self._whole = {
            name: Effects(UNTOUCHED, self._outputs, name) for name in self._hosts or ["ort"]
        }
        self._remarks: list[str] = []

    def add(self, batch: Batch, advice: str) -> None:
        plain = self._untouched.run(batch, advice) if self._untouched else None
        self._untouched = None  # It runs the first batch only, to hold the weights once less.
        exact, count = self._staged.run(batch, self._measured), len(self._outputs)
        self._rows.add(exact[count:])
        del exact[count:]
        if plain is not None and not self._hosts:
            self._whole["ort"].add(exact, plain)
        for name in [name for name in self._hosts if name in self._whole]:
            self._run_untouched(name, batch, exact)
        for runner, effects in zip(self._runners, self._effects, strict=True):
            effects.add(exact, self._staged.run(batch, partial(self._by_backend, runner))[:count])
        self.batches += 1

    def _run_untouched(self, name: str, batch: Batch, exact: Sequence[Any]) -> None:
        try:
            if is_first := name not in self._hosted:
                self._hosted[name] = Hosted(self._hosts[name], self._model, slot="whole")
            got = self._hosted[name](batch)
            if is_first and (own := self._hosted[name].ran()[1]):
                self._remarks.append(
                    f"{name} computes the model in {own.dtype}, unless {own.setting}"
                )
        except UsageError as error:
            if self._strict:
                raise
            del self._whole[name]
            self._remarks.append(str(error))
        else:
            self._whole[name].add(list(map(as_array, exact)), [got[k] for k in self._outputs])

    @property
    def effects(self) -> list[Effects]:
        """A backend that never stood in has no effect to show, which is not an effect of 0."""
        stood = [any(own.values()) for own in self._stood_in.values()]
        own = [effects for effects, did in zip(self._effects, stood, strict=True) if did]
        return own + list(self._whole.values()) if own or self._rows.groups or self._strict else []

    def results(self) -> tuple[list[Result], list[Result]]:
        """On the model's values, and on the golden inputs.

        A second spelling of one activation is told from the first by its number.
        """
        found, on_golden, spellings = [], [], Counter[Any]()
        for rule, reach in self._reaches.items():
            spellings[rule.key] += 1
            origin = f" @spelling {spellings[rule.key]}" if spellings[rule.key] > 1 else ""
            on_golden += (golden := check_group(self._plan, self._session.started, rule))
            own = reach.results(golden)
            if all(math.isnan(seen.low) for seen in self._seen.values() if seen.rule == rule):
                reason = "every value that reaches it is NaN"
                own = [r if r.findings else replace(r, status=ERROR, reason=reason) for r in own]
            found += [replace(r, backend=r.backend + origin, origin=origin) for r in own]
        found += self._rows.results(self._plan, self._runners)
        return list(map(self._plan.baselines.across_inputs, found)), on_golden

    @property
    def gaps(self) -> set[CellKey]:
        """The cells of the model that the contract says nothing of."""
        return {rule.key for rule in self._reaches if rule.gap}

    def use(self, site: Site) -> Use:
        seen, nodes = self._seen.get(site), tuple(node.name for node in site.chain.nodes)
        use = Use(site.instance.name, site.name, nodes, site.chain.operators, self.operators[site])
        if seen is None or not seen.count:
            return use
        ends = seen.low, seen.high
        return replace(use, dtype=seen.rule.fmt.name, values=seen.count, range=ends)

    def remarks(self) -> Iterable[str]:
        yield from self._remarks
        for backend, own in self._stood_in.items():
            if any(own.values()) and (lacking := [name for name, did in own.items() if not did]):
                yield f"{backend} did not run {', '.join(lacking)}, so its effect leaves that out"
        for rule, reach in self._reaches.items():
            if reach.outside and not rule.gap:
                yield f"outside the range, ungraded: {reach.outside:,} values that reach {rule.key}"
        nodes = (n for graph in graphs.every_graph(self._model.proto.graph) for n in graph.node)
        if any(map(is_random, nodes)):
            yield "the model draws random numbers, so each effect includes its own noise"

    def _rule(self, site: Site, x: NDArray[Any]) -> Rule:
        if site not in self._seen:
            alone = site.chain.alone(self._model.proto, x.dtype).SerializeToString()
            graph, fmt = base64.b64encode(alone).decode(), FORMATS[x.dtype.name]
            cell = Cell(site.instance, fmt, "forward", graph)
            self._seen[site] = _Seen(Rule(cell, self._plan.contract))
        return self._seen[site].rule

    def _measured(self, site: Site, x: NDArray[Any]) -> NDArray[Any]:
        rule = self._rule(site, x)
        if x.size:
            seen = self._seen[site]
            seen.count += x.size
            seen.low = float(np.fmin(seen.low, np.fmin.reduce(x, None)))
            seen.high = float(np.fmax(seen.high, np.fmax.reduce(x, None)))
            if rule not in self._reaches:
                examination = Examination(self._plan.baselines, rule, self._runners, Terms())
                self._reaches[rule] = Reach(rule, examination)
            self._reaches[rule].add(site, x)
        return oracle.rounded(rule.instance, x, rule.fmt)

    def _by_backend(self, runner: Runner, site: Site, x: NDArray[Any]) -> NDArray[Any]:
        rule, stood = self._rule(site, x), self._stood_in[runner.text]
        if x.size and stood.get(name := f"{rule.instance.name} {rule.fmt.name}", True):
            outcome = outcome_of(runner, rule.cell, rule.cell.vector(x.ravel()))
            stood[name] = not outcome.status
            if stood[name]:
                return outcome.flat.reshape(x.shape)
        return oracle.rounded(rule.instance, x, rule.fmt)
