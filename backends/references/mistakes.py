"""The table of the mistakes that kernels' authors make.

The rows are tried from the top, as far as a search's budget goes. A fitted constant comes last,
since it can mimic several of the others. To add a mistake, write a function that yields its
`StepChange`s, and give it a row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from . import wrong_formulas as formulas
from . import wrong_ranges as ranges
from . import wrong_roundings as roundings
from .rounding import TF32
from .sites import Sites, StepChange
from .truth import Instruction


@dataclass(frozen=True)
class MistakeRow:
    """One kind of mistake. It is made either `in_a_step` or `throughout` the program."""

    cause: str
    """A finding's word for it."""
    cure: str = ""
    in_a_step: Callable[[Sites, Instruction], Iterator[StepChange]] | None = None
    throughout: Callable[[Sites], Iterator[StepChange]] | None = None
    as_good_as: str = ""
    """See `mistake_messages.TapeMistake`."""

    @property
    def has_a_derivative(self) -> bool:
        """Whether a backward pass could be derived from it, as none is from a rounding."""
        return self.cause not in ("narrow_precision", "half_precision_sum", "truncation")


_IEEE = 'give tl.dot input_precision="ieee", or turn off allow_tf32'
_WIDEN = "keep it in float32"
_ROUND = "round to nearest, ties to even"
_DIVIDE = "divide by the count that the reference does"
_MOVE_EPS = "add eps where the reference does"

TABLE = {
    "tf32": MistakeRow(
        "narrow_precision", _IEEE, throughout=roundings.products_in_tf32, as_good_as=TF32.name
    ),
    "gelu": MistakeRow("variant", "use the reference's form of GELU", formulas.other_gelus),
    "eps outside": MistakeRow("eps_outside_root", _MOVE_EPS, formulas.eps_outside_the_root),
    "eps inside": MistakeRow("variant", _MOVE_EPS, formulas.eps_inside_the_root),
    "variance": MistakeRow("unbiased_variance", _DIVIDE, formulas.other_variances),
    "mean": MistakeRow("constant", _DIVIDE, formulas.other_means),
    "off by one": MistakeRow("variant", "check < against <=, and the offset", ranges.off_by_one),
    "finite mask": MistakeRow("mask_leak", "mask with -inf", formulas.finite_masks),
    "base": MistakeRow(
        "variant", "check the factor log2(e) that goes with it", formulas.other_bases
    ),
    "round": MistakeRow("truncation", _ROUND, roundings.other_rounds),
    "cast": MistakeRow("truncation", _ROUND, roundings.truncating_casts),
    "products": MistakeRow(
        "narrow_precision", "keep them in float32", throughout=roundings.narrow_products
    ),
    "left out": MistakeRow("term_dropped", "", formulas.steps_left_out),
    "input": MistakeRow("narrow_precision", _WIDEN, roundings.narrow_inputs),
    "step": MistakeRow("narrow_precision", _WIDEN, roundings.narrow_steps),
    "accumulator": MistakeRow(
        "half_precision_sum", "accumulate in float32", roundings.narrow_accumulators
    ),
    "sign": MistakeRow("variant", "", formulas.other_signs),
    "tail": MistakeRow(
        "term_dropped", "check the loop's bound, and its last block", ranges.dropped_tails
    ),
    "constant": MistakeRow("constant", "", formulas.other_constants),
}
