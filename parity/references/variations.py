"""The ways in which a call may differ from the ordinary one of its shape. The plan lists them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice

import numpy as np

from parity.backend import Array
from parity.core.limits import inside
from parity.core.sample import CONSTANT_DY

from . import layouts
from .example import Example, masked_places, named_together
from .integers import MOST_CHANGES, changes_of, marked
from .messages import WITH_NAN, FusedSample
from .numbers import is_a_length, other_values
from .reference import NotTaken
from .values import CHANGES, HardValues, ValueKind, changes

_RUNS_OF_INFINITY = changes("inf-first inf-last inf-short")
_OF_COTANGENTS = changes("large small zero-rows")


@dataclass(frozen=True)
class PlannedCall:
    sample: FusedSample
    repeats: Sequence[FusedSample] = ()
    """The same call in other layouts and modes, which have the same truth."""
    is_first: bool = False
    """It is the first at its shape, so a kernel that raises only refuses that shape."""
    has_a_fallback: bool = False
    """It stands in for a large example, and if it is refused then another shape will."""
    opens_a_mask: bool = False
    """It counts only if the reference then masks no more than it did."""


class OrdinaryCall:
    """The ordinary sample of one shape, and the others that are made of it."""

    def __init__(self, example: Example, sample: FusedSample, prefix: str) -> None:
        self._example, self.sample, self._prefix = example, sample, prefix
        self.tensor: Callable[[HardValues, str], Array] = cache(partial(example.changed, sample))
        """One input with hard values."""
        self.with_moved: Callable[[str], FusedSample | None] = cache(self._with_moved)

    def holding(self, name: str, words: str, tensors: dict[str, Array]) -> FusedSample | None:
        """None if that would change nothing."""
        sample = self.sample
        if all(np.array_equal(array, sample.tensors[key]) for key, array in tensors.items()):
            return None
        return replace(self._called(name, words), tensors={**sample.tensors, **tensors})

    def changed(self, change: HardValues, names: Sequence[str], label: str) -> FusedSample | None:
        name = f"{label}-{change.name}" if label else change.name
        tensors = {key: self.tensor(change, key) for key in names}
        sample = self.holding(name, f"{named_together(names)} {change.words}", tensors)
        return replace(sample, change=change.name) if sample else None

    def _called(self, name: str, words: str) -> FusedSample:
        sample = self.sample
        about = f"{sample.about}; {words}" if sample.sizes != self._example.sizes else words
        return replace(sample, name=f"{self._prefix}-{name}" if self._prefix else name, about=about)

    def _with_moved(self, name: str) -> FusedSample | None:
        """With another value of one plain number, if the reference's output follows that.

        If the reference looks for it among some integers, as for an `ignore_index`, they get it.
        """
        example, value = self._example, self.sample.params[name]
        if is_a_length(value, self.sample):
            return None
        free = example.reference.integers_at(self.sample.sizes)
        holders = [key for key in example.integers if key in free and value in free[key].constants]
        for other in other_values(value, example.holds.get(name)):
            tensors = dict(self.sample.tensors)
            if type(other) is int:
                tensors |= {key: marked(other, tensors[key]) for key in holders}
            sample = self._called(f"{name}-moved", f"{name} = {other}")
            params = {**sample.params, name: other}
            with suppress(NotTaken):
                moved, truth = example.reference.truth(
                    replace(sample, tensors=tensors, params=params, moved=name)
                )
                _, before = example.reference.truth(self.sample)
                if not all(np.array_equal(y, before.results[k]) for k, y in truth.results.items()):
                    return moved
        return None


Variation = Callable[[OrdinaryCall], PlannedCall | None]
"""Makes one call of a shape's ordinary sample, if it has a place there."""


class VariationMaker:
    """Those that one example has a use for."""

    def __init__(self, example: Example, *, has_conditions: bool) -> None:
        self._example, self._interface = example, example.interface
        self._has_conditions = has_conditions
        self._has_broadcasts = has_conditions and not example.assumed.dense
        self._maskable: list[str] | None = None

    def find_masks(
        self, ordinary: OrdinaryCall, has_a_place: Callable[[PlannedCall], bool]
    ) -> None:
        """Finds once the arguments in which the reference takes -inf for a mask. A v is none."""
        if self._maskable is not None:
            return

        def takes_masks(name: str) -> bool:
            samples = (ordinary.changed(run, [name], name) for run in _RUNS_OF_INFINITY)
            return any(has_a_place(PlannedCall(sample)) for sample in samples if sample)

        arguments = [] if self._example.assumed.finite else self._example.arguments
        # The calls of a single argument are each asked about anyway.
        self._maskable = arguments if len(arguments) == 1 else list(filter(takes_masks, arguments))

    def in_all(self, hard: Sequence[HardValues]) -> list[Variation]:
        names = self._example.arguments
        return [partial(self._changed, change, names, "") for change in hard if names]

    def in_each(self, hard: Sequence[HardValues]) -> list[Variation]:
        names = self._example.arguments if len(self._example.arguments) > 1 else []
        return [partial(self._changed, change, [name], name) for name in names for change in hard]

    def in_parameters(self, hard: Sequence[HardValues]) -> list[Variation]:
        names = self._example.parameters
        return [partial(self._changed, change, names, "parameters") for change in hard if names]

    def in_cotangents(self) -> list[Variation]:
        if not (names := list(self._interface.cotangents)):
            return []
        others = [partial(self._changed, change, names, "dy") for change in _OF_COTANGENTS]
        return [self._with_constant_cotangents, self.with_opposed_cotangents, *others]

    def in_masks(self, hard: Sequence[HardValues]) -> list[Variation]:
        """Data with its masked places back, and each mask opened so that it hides nothing."""
        variations: list[Variation] = []
        if self._example.masked_arguments:
            finite = [change for change in hard if change.kind is ValueKind.FINITE]
            variations += [partial(self._masked_again, change) for change in (None, *finite)]
        for name in self._example.masks:
            variations += [partial(self._with_mask_at, name, value) for value in (0, 1)]
        return variations

    def in_runs_of_masks(self) -> list[Variation]:
        """Each mask with one half of its rows' places hidden, which may fill whole blocks."""
        return [
            partial(self._with_half_a_mask, name, half)
            for name in self._example.masks
            for half in ("first", "last")
        ]

    def in_integers(self) -> list[Variation]:
        names = self._example.integers
        return [partial(self._with_integers, n, at) for n in names for at in range(MOST_CHANGES)]

    def in_numbers(self, hard: Sequence[HardValues]) -> list[Variation]:
        """Each plain number moved, also beside hard values: a cap shows only on large ones."""
        names = self._example.numbers
        return [partial(self._with_number, n, change) for n in names for change in (None, *hard)]

    def with_nan(self) -> list[Variation]:
        """In one row of each argument, and in the places that the reference does not use."""
        if self._example.assumed.finite:
            return []
        nan, names = CHANGES[WITH_NAN], self._example.arguments
        in_rows = [partial(self._changed, nan, [name], name) for name in names]
        return [self._with_nan_where_unused, *in_rows]

    def with_opposed_offsets(self, ordinary: OrdinaryCall) -> PlannedCall | None:
        """The products of the first two inputs, as of q and k, are then all below a mask's -1e4."""
        if len(self._example.arguments) < 2:
            return None
        first, second, *_ = self._example.arguments
        up, down = CHANGES["offset"], CHANGES["negative-offset"]
        tensors = {first: ordinary.tensor(up, first), second: ordinary.tensor(down, second)}
        words = f"{first} {up.words}, and {second} {down.words}"
        sample = ordinary.holding(f"opposed-{up.name}", words, tensors)
        return PlannedCall(replace(sample, change=up.name)) if sample else None

    def broadcasts(self) -> list[Variation]:
        written = self._interface.written.values()
        names = [name for name in self._example.arguments if name not in written]
        return [partial(_broadcast, name) for name in names if self._has_broadcasts]

    def conditions(self, sample: FusedSample, *, is_quick: bool) -> Iterator[FusedSample]:
        if self._interface.requires_grad:
            yield from layouts.in_rarer_modes(sample)
        if self._has_conditions:
            names = [name for name in sample.tensors if name not in self._interface.state]
            yield from layouts.in_other_layouts(
                sample, names, is_quick=is_quick, is_dense=self._example.assumed.dense
            )
        yield from self.histories(sample)

    def histories(self, sample: FusedSample) -> Iterable[FusedSample]:
        return layouts.after_other_calls(sample) if self._has_conditions else ()

    def _with_integers(self, name: str, at: int, ordinary: OrdinaryCall) -> PlannedCall | None:
        """The change with this number, of those that the input has at this shape."""
        free = self._example.reference.integers_at(ordinary.sample.sizes).get(name)
        given = ordinary.sample.tensors[name]
        if (
            change := next(islice(changes_of(free, given) if free else (), at, None), None)
        ) is None:
            return None
        integers = change.apply(given).copy()
        if not inside(integers, self._example.holds.get(name)).all():
            return None
        words = f"{name} {change.words}"
        sample = ordinary.holding(f"{name}-{change.name}", words, {name: integers})
        return PlannedCall(sample) if sample else None

    def _with_number(
        self, name: str, change: HardValues | None, ordinary: OrdinaryCall
    ) -> PlannedCall | None:
        if (moved := ordinary.with_moved(name)) is None:
            return None
        if change is None:
            return PlannedCall(moved)
        if (hard := ordinary.changed(change, self._example.arguments, "")) is None:
            return None
        tensors = {key: hard.tensors[key] for key in self._example.arguments}
        return PlannedCall(
            replace(
                moved,
                name=f"{moved.name}-{change.name}",
                about=f"{hard.about}; {name} = {moved.params[name]}",
                tensors={**moved.tensors, **tensors},
                change=change.name,
            )
        )

    def _with_nan_where_unused(self, ordinary: OrdinaryCall) -> PlannedCall | None:
        example, sample = self._example, ordinary.sample
        unused = example.reference.unused_places(sample)
        values = {
            name: np.where(unused[name], np.nan, example.floats(sample, name))
            for name in example.arguments
            if name in unused
        }
        words = f"NaN in the places of {' and '.join(values)} that the reference does not use"
        tensors = {name: example.holding(sample, values).tensors[name] for name in values}
        with_nan = ordinary.holding(f"unused-{WITH_NAN}", words, tensors)
        return PlannedCall(replace(with_nan, change=WITH_NAN)) if with_nan else None

    def _with_constant_cotangents(self, ordinary: OrdinaryCall) -> PlannedCall | None:
        """Autograd hands these over as a broadcast, if the loss is a sum."""
        names, shapes = list(self._interface.cotangents), ordinary.sample.tensors
        constants = {name: np.full(shapes[name].shape, 0.37) for name in names}
        tensors = dict(self._example.holding(ordinary.sample, constants).tensors)
        sample = ordinary.holding(CONSTANT_DY, "the same dy everywhere, as from a sum", tensors)
        if sample is None:
            return None
        repeats = [layouts.as_a_broadcast(sample, names)] if self._has_broadcasts else []
        return PlannedCall(sample, repeats)

    def with_opposed_cotangents(self, ordinary: OrdinaryCall) -> PlannedCall | None:
        """What two results send back to one input then cancels, and shows a step that is coarse."""
        if len(self._interface.cotangents) < 2:
            return None
        first, *others = self._interface.cotangents
        dy, tensors = self._example.floats(ordinary.sample, first), ordinary.sample.tensors
        opposed = {name: -dy for name in others if tensors[name].shape == dy.shape}
        changed = dict(self._example.holding(ordinary.sample, opposed).tensors)
        sample = ordinary.holding("dy-opposed", f"the other gradients equal to -{first}", changed)
        return PlannedCall(sample) if sample else None

    def _masked_again(
        self, change: HardValues | None, ordinary: OrdinaryCall
    ) -> PlannedCall | None:
        names, words = self._example.arguments, "masked as in the example"
        unmasked = ordinary.sample if change is None else ordinary.changed(change, names, "")
        if unmasked is None:
            return None
        name = "masked"
        if change is not None:
            name, words = (
                f"masked-{change.name}",
                f"{named_together(names)} {change.words}, {words}",
            )
        sample = ordinary.holding(name, words, dict(self._example.masked_again(unmasked).tensors))
        return PlannedCall(sample) if sample else None

    def _with_half_a_mask(self, name: str, half: str, ordinary: OrdinaryCall) -> PlannedCall | None:
        """That half of each row has the mask's least value, and the other half its greatest."""
        mask, fmt = ordinary.sample.tensors[name], self._example.format_of(name)
        if not mask.ndim or not mask.size:
            return None
        in_half = (2 * np.arange(mask.shape[-1]) < mask.shape[-1]) == (half == "first")
        if mask.dtype == bool:
            row, words = ~in_half, "False"
        else:
            given = self._example.floats(self._example.given, name)
            fills = given[masked_places(given)]
            least, greatest = (fills[0], 0) if fills.size else (0, 1)
            row, words = fmt.cast(np.where(in_half, least, greatest).astype(float)), f"{least:g}"
        words = f"{name} {words} in just the {half} half of each row"
        tensor = np.broadcast_to(row, mask.shape).copy()
        sample = ordinary.holding(f"{name}-{half}-half", words, {name: tensor})
        return PlannedCall(sample) if sample else None

    def _with_mask_at(self, name: str, value: int, ordinary: OrdinaryCall) -> PlannedCall | None:
        """Which of the two values opens a mask is for the reference to show."""
        mask, fmt = ordinary.sample.tensors[name], self._example.format_of(name)
        is_boolean = mask.dtype == bool
        if value and not is_boolean and not (fmt.unpack(mask) == 1).any():
            return None  # It is added to the scores, and so only 0 leaves them as they are.
        filled = np.full(mask.shape, value)
        tensor = filled.astype(bool) if is_boolean else fmt.cast(filled)
        word = str(bool(value) if is_boolean else value)
        sample = ordinary.holding(
            f"{name}-all-{word.lower()}", f"{name} all {word}", {name: tensor}
        )
        return PlannedCall(sample, opens_a_mask=True) if sample else None

    def _changed(
        self, change: HardValues, names: Sequence[str], label: str, ordinary: OrdinaryCall
    ) -> PlannedCall | None:
        if change.kind is ValueKind.MASKED:
            names = [name for name in names if name in (self._maskable or ())]
            if label and names == self._maskable:  # The call for all the inputs is the same.
                return None
        sample = ordinary.changed(change, names, label)
        return PlannedCall(sample) if sample else None


def _broadcast(name: str, ordinary: OrdinaryCall) -> PlannedCall | None:
    """One tensor repeats its first slice: as a dense tensor, and then as `expand` gives it."""
    tensor = ordinary.sample.tensors[name]
    if not (axes := [axis for axis, length in enumerate(tensor.shape) if length > 1]):
        return None
    repeated = np.broadcast_to(tensor.take([0], axes[0]), tensor.shape).copy()
    words = f"{name} the same all along its axis {axes[0]}"
    sample = ordinary.holding(f"{name}-repeated", words, {name: repeated})
    return (
        PlannedCall(sample, [layouts.as_a_broadcast(sample, [name], axes[0])]) if sample else None
    )
