"""What the side that grades and its workers say to each other. Workers import this: numpy only.

Each request is a dataclass, and names its reply. A tensor travels as an array of its bits if numpy
lacks its type.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from parity.backend import Array
from parity.core.outcome import Outcome
from parity.core.sample import Sample

from .tiling import Tiling

MOST_VALUES = 1 << 22
"""In one tensor of a call that is traced whole. A larger example is graded on a few slices."""
ALL_SIZES = "sizes"
"""What `--hold` calls them."""
REAL_SIZE = "real-size"
"""The name of the sample whose copies make a large example."""
WITH_NAN = "nan"
"""The name of the hard values that hold a NaN."""
MASK_FILL = -9e3
"""A value below this is a mask. The mildest in use is -1e4, which bfloat16 holds as -9,984."""
SIGMAS = 7
"""An output may be off by so many standard deviations, which a few runs only estimate."""
MOST_RUNS = 32
"""So many reruns are made before an output fails narrowly."""
IGNORED_NUMBER = "ignored number"
"""The kind of mistake that keeps the example's value of a plain number, which is its site."""
IGNORED_UPSTREAM = "ignored upstream"
"""The kind of mistake whose backward pass takes the gradient that it is given for 1."""

IntegerUse = Literal["index", "number"]
Sizes = Mapping[str, int]
Tree = Any
"""Tuples, lists and dicts, as in the example. A leaf is the name of a tensor or a plain value."""


def within(length: int, ends: tuple[int, int] | None) -> int:
    """The nearest length in a size's range, if it has one."""
    return length if ends is None else min(max(length, ends[0]), ends[1])


@dataclass(frozen=True)
class Interface:
    """How the reference is called and what comes of it, at any size. A kernel must do the same."""

    arguments: Tree
    keywords: Tree
    dtypes: Mapping[str, str]
    """Of each tensor that goes in: the arguments, a module's state, and then the cotangents."""
    state: Mapping[str, str] = field(default_factory=dict)
    """The inputs that are a module's parameters and buffers, each with its attribute."""
    parameters: Sequence[str] = ()
    """Those of `state` that are no buffers."""
    requires_grad: Sequence[str] = ()
    """The inputs that do in training."""
    device: str = "cpu"
    """Where the example lies."""
    constructor: Tree = None
    """If the reference is a class, the arguments that it is made with."""
    is_a_closure: bool = False
    """Whether it is no module, so that its `state` is what it closes over."""

    results: Mapping[str, str] = field(default_factory=dict)
    """The dtype of each tensor that is graded. The next three fields say what they are."""
    returned: Sequence[str] = ()
    written: Mapping[str, str] = field(default_factory=dict)
    """Each is the input of that name, after the call."""
    gradients: Mapping[str, str] = field(default_factory=dict)
    """Each is that of the input of that name."""

    unreturned: Sequence[str] = ()
    """Those of `written` that the reference does not also return. A kernel may, last."""
    overwritten: Sequence[str] = ()
    """The inputs that are written without being read, as an `out=` buffer is."""
    cotangents: Mapping[str, str] = field(default_factory=dict)
    """The tensors that the backward pass is given, each with the result that it belongs to."""


@dataclass(frozen=True, eq=False)
class FusedSample(Sample):
    """One call of a reference or its kernel. `params` are its plain values."""

    sizes: Sizes = field(default_factory=dict)
    """Those that the example function was given."""
    change: str = ""
    """The name of the hard values that it holds, if any."""
    mode: str = "training"
    """One of `layouts.MODES`."""
    history: str = ""
    """`interleaved` if another forward pass follows its own, or `unset` if even the memory that
    compiled code allocates holds NaN."""
    moved: str = ""
    """The name of the plain value that differs from the example's, if any."""
    tiling: Tiling | None = None
    """How it is copied to the real size, for a kernel."""
    origins: Mapping[str, Array] = field(default_factory=dict)
    """With a tiling, the flat place in the real result of the copy that stands for each output."""


@dataclass(frozen=True)
class FreeIntegers:
    """An input of integers whose values may vary."""

    use: IntegerUse
    bound: int | None
    """The length of what it indexes, if that is known."""
    constants: Sequence[int]
    """Those that the reference compares it with, such as -100."""


# Of the reference's worker. Each request that runs the user's code may be `Rejected`.


@dataclass(frozen=True)
class Rejected:
    """The example or the reference raised, as either may at a size that makes no sense."""

    reason: str
    is_too_large: bool = False


@dataclass(frozen=True)
class Open:
    """Makes the example and traces it. The reply is `Opened`."""

    wants_gradients: bool | None
    """None leaves that to the example's `requires_grad`."""
    tensors: Mapping[str, Array] = field(default_factory=dict)
    """The example, if it comes from a file."""
    dtypes: Mapping[str, str] = field(default_factory=dict)
    returned_types: Sequence[str] = ()
    """What each returned tensor is cast to, if the reference gives float64 for a narrower type."""
    holds: Mapping[str, tuple[float, float] | None] = field(default_factory=dict)
    """The range of each size or input that is held, or None if it stays as in the example."""
    dtype: str = ""
    """What the example's floats are cast to, if anything."""


@dataclass(frozen=True)
class Close:
    """Lets go of the example, which may be large. There is no reply."""


@dataclass(frozen=True)
class AtSizes:
    """Makes the example at other sizes and traces it. The reply is `Traced`."""

    sizes: Sizes


@dataclass(frozen=True)
class Trace:
    """Traces a sample whose values may take the reference another way. The reply is `Traced`."""

    sample: FusedSample


@dataclass(frozen=True)
class Traced:
    sample: FusedSample
    """With the shapes of its results, and its cotangents."""
    cost: int
    """About how many values one run of the tape makes."""
    free_integers: Mapping[str, FreeIntegers]


@dataclass(frozen=True)
class Opened:
    interface: Interface
    example: Traced
    """If it is large, a smaller call stands in for it."""
    real_size: FusedSample | None
    """Only if it is large."""
    sizes: Sizes
    """Those that vary, at their real lengths."""
    ranges: Mapping[str, tuple[int, int]]
    size_names: Sequence[str]
    """Those that are held too."""
    closed_over: Mapping[str, int]
    """The integers that the reference reads from outside. One may stand for a size."""


@dataclass(frozen=True)
class FindUnused:
    """Finds the places of the inputs that the reference does not use. The reply is a dict of
    masks."""

    sample: FusedSample


@dataclass(frozen=True)
class FindTruth:
    """Runs a sample's tape in float64. The reply is `TrueValues`, or None if it has no tape."""

    sample: FusedSample


@dataclass(frozen=True)
class TrueValues:
    results: Mapping[str, Array]
    masked: int
    """How many masked values, such as -inf, reached an `exp`, a maximum or an order."""
    multiplies_infinity: bool
    """Whether an infinity reached a matmul, a convolution or a code, where it is no mask."""
    saturates: bool
    """Whether a softmax got scores from a product that are too large for float32 to tell apart."""
    passes_nan_on: bool = False
    """Whether a NaN among the inputs reached a forward result. The rows that depend on such a NaN
    are then all NaN in `results`, and are not graded."""


@dataclass(frozen=True)
class Rerun:
    """Reruns a sample's tape with each step disturbed, up to `runs` times in all. The reply is
    `Spread`."""

    sample: FusedSample
    runs: int
    as_good_as: str | None
    """The type whose rounding the kernel's author allows every step."""


@dataclass(frozen=True)
class Ranking:
    """What an output of indices, such as an argmax, was chosen by."""

    keys: Array
    """A row for each set of candidates."""
    slack: Array
    """How far each key may be off."""
    rows: Array
    """For each output, its row of `keys`."""
    is_distinct: bool
    """Whether the outputs of one row must all differ."""


@dataclass(frozen=True)
class PackedCodes:
    """Of a result that has several codes in each integer."""

    width: int
    """The bits of one code."""
    reach: Array
    """How far a near tie moved each code, with a row for each integer."""


@dataclass(frozen=True)
class Spread:
    """How far the reruns lay from the truth."""

    deviations: Mapping[str, Array]
    """The standard deviation of each output."""
    flips: Mapping[str, Array]
    """The most that a near tie moved each output. Empty if the tape decides nothing."""
    choices: Mapping[str, tuple[float, float]]
    """For the results that come of an order: the least and greatest value that a tie gave."""
    rankings: Mapping[str, Ranking]
    is_coarse: bool
    """Whether some step has fewer bits than float32."""
    packed: Mapping[str, PackedCodes] = field(default_factory=dict)


@dataclass(frozen=True)
class RunInRange:
    """Runs a sample's tape within the range of each step's type. The reply is `ResultValues`: NaN
    where a step overflows, and with subnormals flushed to zero."""

    sample: FusedSample
    is_extreme: bool
    """Its values lie near an end of their type's range. Steps in float64 then have the range of the
    kernel's widest type."""


@dataclass(frozen=True)
class RunAsWritten:
    """Calls the reference itself. The reply is `ResultValues`."""

    sample: FusedSample


@dataclass(frozen=True)
class ResultValues:
    results: Mapping[str, Array]
    """In float64."""


# Of a kernel's worker.


@dataclass(frozen=True)
class CallKernel:
    """The reply is `Returned`."""

    interface: Interface
    sample: FusedSample


@dataclass(frozen=True)
class Returned:
    outcome: Outcome
    """With every result that the kernel gave. A status means that its forward pass gave none."""
    dtypes: Mapping[str, str] = field(default_factory=dict)
    backward: Outcome | None = None
    """Why the backward pass gave none, if it was wanted."""
    framework: str = ""
    """`torch`, `numpy` or `jax`."""
    has_state: bool = False
    """Whether it is a module, and so can be given the reference's parameters and buffers."""
    gradient: str = ""
    """The name of its backward pass, if it has one by hand."""
    is_interpreted: bool = False
    """Whether Triton's interpreter ran it."""
    origins: Mapping[str, Array] = field(default_factory=dict)
    """For a sample with a tiling, the results are as `Tiling.extremes` gives them, and these are
    their places."""
