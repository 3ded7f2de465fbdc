"""A finding in words.

Each fact about a finding is worded here, once. A format chooses which facts to show and lays them
out, so the terminal, the page, JUnit and a bug report cannot disagree. A fact that does not apply
is the empty string, which the helpers in `text.py` leave out.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from parity.core.dtypes import INTEGER
from parity.core.grades import Symptom
from parity.core.impact import EDGE, SERIOUS, noticeable
from parity.core.results import Finding, Result

from . import numbers, text

_COUNT_OF_DIGITS = re.compile(r"^(every digit lost|only \d+ digits? right)(; )?")
_FAILURE_BY_CAUSE = {
    "crash": "crashes",
    "exception": "raises an exception",
    "wrong_form": "returns the wrong shape or type",
}
WITHOUT_OUTPUT = {
    Symptom.CALL_FAILED.word: "call failed",
    Symptom.INPUT_ALTERED.word: "input altered",
    Symptom.SIDE_VARIES.word: "side of kink varies",
}
"""The symptoms that no single output shows, each with the words that stand in for a figure."""


@dataclass(frozen=True)
class Facts:
    """What a report can say of one finding of `result`. The numbers are of its worst output."""

    result: Result
    finding: Finding

    # What went wrong.

    @property
    def failure(self) -> str:
        """What the call did, if it left no output to show: "crashes in the case 'one row'"."""
        finding = self.finding
        if finding.symptom == Symptom.CALL_FAILED.word:
            verb = _FAILURE_BY_CAUSE.get(finding.cause, "gives no result")
        elif finding.symptom == Symptom.INPUT_ALTERED.word:
            verb = "alters its input,"
        else:
            return ""
        return f"{verb} {finding.condition if finding.when else self._in_the_case}"

    @property
    def got(self) -> str:
        """The kernel's output, with enough digits for its error to show."""
        worst = self.finding.worst
        return f"{worst.got:.{numbers.digits_for(worst)}g}"

    @property
    def truth(self) -> str:
        """The true value, with as many digits as `got`."""
        worst = self.finding.worst
        return numbers.truth_text(worst.truth, numbers.digits_for(worst))

    @property
    def error(self) -> str:
        """As in "off by 0.5 (12.00 ULP)". A count of right digits would repeat that, and is cut."""
        worst = self.finding.worst
        remark = _COUNT_OF_DIGITS.sub("", worst.remark)
        if math.isinf(worst.ulp):
            return remark
        ulp, absolute = numbers.error_texts(worst)
        if share := self._share_that_makes_it_grave:
            measure = f" ({share})"
        elif worst.ulp < numbers.MANY_ULP and self.result.cell.out_dtype != INTEGER.name:
            measure = f" ({ulp} ULP)"
        else:
            measure = ""
        return text.joined(f"off by {absolute}{measure}", remark)

    @property
    def _share_that_makes_it_grave(self) -> str:
        """Why an error that looks slight is more than minor: the results are small too."""
        finding, worst = self.finding, self.finding.worst
        is_by_size = finding.symptom in (Symptom.FAR_OFF.word, Symptom.DIGITS_LOST.word)
        if not is_by_size or finding.impact not in (SERIOUS, EDGE):
            return ""
        if worst.absolute > noticeable(0):
            return ""
        size = abs(float(worst.truth))
        if worst.absolute >= size:
            return "among results that are all small"
        return f"{numbers.rough(100 * worst.absolute / size)}% of the true value"

    @property
    def error_in_full(self) -> str:
        """The whole remark, then the error both in ULP and absolute, if it has a size."""
        worst = self.finding.worst
        if math.isinf(worst.ulp):
            return worst.remark
        ulp, absolute = numbers.error_texts(worst)
        return f"{worst.remark}; {ulp} ULP, {absolute} absolute"

    @property
    def error_in_brief(self) -> str:
        """The figure that decided the grade, short enough for a cell of the page's matrix."""
        worst, symptom = self.finding.worst, self.finding.symptom
        if symptom in WITHOUT_OUTPUT:
            return WITHOUT_OUTPUT[symptom]
        if symptom == Symptom.OUT_OF_RANGE.word:
            # Two digits show that 0 was passed, but not that 1 was.
            got = numbers.short(worst.got) if abs(worst.got) < 0.1 else f"{worst.got:.8g}"
            return f"out of range: {got}"
        if math.isinf(worst.ulp) or symptom == Symptom.FINITE.word:
            return f"{worst.got:.2g} for {numbers.truth_text(worst.truth, 2)}".replace("nan", "NaN")
        if worst.grade == "wrong" or worst.ulp >= numbers.MANY_ULP:
            return f"off by {numbers.short(worst.absolute)}"
        if worst.ulp <= 1:  # With a bias or a wrong sign, no single error is too large.
            return text.printable(worst.remark.partition(";")[0])
        return f"off by {numbers.short(worst.ulp)} ULP"

    # Where it goes wrong.

    @property
    def where(self) -> str:
        """The input of the worst output, exactly; for a tensor op, also its index and case."""
        return numbers.where_text(self.finding.worst, self.result.cell)

    @property
    def where_in_brief(self) -> str:
        """The same, short enough for a cell of the page's matrix."""
        finding = self.finding
        if finding.when and finding.symptom == Symptom.CALL_FAILED.word:
            return text.shortened(finding.condition)
        if place := finding.worst.place:
            return text.shortened(place.about)
        at_x = f"at x = {finding.worst.x:.4g}".replace("nan", "NaN")
        return f"{at_x}, in some calls" if finding.when else at_x

    @property
    def extent(self) -> str:
        """How many fail, and where: "12 inputs from -20 to -17". It follows `where`."""
        finding = self.finding
        if place := finding.worst.place:
            # The case has just been put in words. Its name only helps to find it in a baseline.
            name = f", which the baseline calls {place.case}" if finding.standing else ""
            return f"{text.plural(finding.count, 'output')} of that case{name}"
        region = numbers.region_text(finding.region, self.result.cell)
        return f"{text.plural(finding.count, 'input')} {region}"

    @property
    def fails_at(self) -> str:
        """The extent, as a clause."""
        return f"it fails at {self.extent}"

    @property
    def condition(self) -> str:
        """The only calls that show it; or, if a plain call shows it, the calls that do not."""
        if self.finding.when:
            return f"only {self.finding.condition}"
        if right_in := self.finding.condition.removeprefix("only in some calls: "):
            return f"it fails on ordinary contiguous input, and is {right_in}"
        return ""

    @property
    def trigger(self) -> str:
        """What separates failing calls from passing ones, unless it needs a condition."""
        return "" if self.finding.when else self.finding.trigger

    @property
    def reach(self) -> str:
        """For a model: the layers whose values meet it, those that do so most often first."""
        if not self.finding.layers:
            return ""
        layers = sorted(self.finding.layers, key=lambda layer: -layer.count / layer.values)
        names = [f"{layer.name} ({numbers.ratio(layer.count, layer.values)})" for layer in layers]
        share = numbers.ratio(self.finding.count, self.result.inputs)
        where = f"{text.plural(len(layers), 'layer')}: {text.first_few(names)}"
        return f"reached by {share} of the values, in {where}"

    @property
    def _in_the_case(self) -> str:
        place = self.finding.worst.place
        return f"in the case '{place.about}'" if place else ""

    # Why it goes wrong.

    @property
    def cause(self) -> str:
        """The name of the cause, if it is known."""
        return "" if self.finding.cause == "unknown" else self.finding.cause

    @property
    def kind(self) -> str:
        """The word to group it by: its cause, or else its symptom."""
        return self.cause or self.finding.symptom

    @property
    def labelled_cause(self) -> str:
        """As in "cause: overflow"."""
        return f"cause: {self.cause}" if self.cause else ""

    @property
    def explained_cause(self) -> str:
        """As in "cause (overflow): ...", or whichever of the cause and its evidence there is."""
        if self.cause and self.finding.explanation:
            return f"cause ({self.cause}): {self.finding.explanation}"
        return self.finding.explanation or self.labelled_cause

    @property
    def why(self) -> str:
        """The evidence for the cause, and the cure, as sentences."""
        cure = f"cure: {self.finding.cure}" if self.finding.cure else ""
        return text.sentences(self.finding.explanation, cure)

    # The whole of it.

    @property
    def example(self) -> str:
        """One call that shows it, as in `logsigmoid(-16.07) = -inf`."""
        cell, worst = self.result.cell, self.finding.worst
        name = cell.activation.partition("(")[0]
        if cell.types != "float32":
            name = f"{cell.types} {name}"
        if cell.direction != "forward":
            name = f"{name} {cell.direction}"
        if self.failure:
            return f"{name} {self.failure}"
        if worst.place:
            return f"{name} = {self.got} {self._in_the_case}"
        return f"{name}({numbers.x_text(worst.x, cell)}) = {self.got}"

    @property
    def description(self) -> str:
        """A few sentences that stand alone: the worst output, the extent and the cause."""
        if self.failure:
            return f"it {self.failure}."
        cause = f" ({self.labelled_cause})" if self.cause else ""
        if self.finding.when:
            extent = text.sentences(f"{self.fails_at}, {self.condition}{cause}")
        else:
            extent = text.sentences(f"{self.fails_at}{cause}", self.condition, self.trigger)
        return f"at {self.where}: got {self.got}, true {self.truth}; {self.error}. {extent}"
