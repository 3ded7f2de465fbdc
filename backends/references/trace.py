"""Records the operators that a reference runs, forward and backward, as a tape.

An operator of several steps is recorded as those steps. The tape serves every sample of the same
shapes, integers and plain values, unless the reference looked at a float to decide what to do.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

from parity.errors import UsageError

from . import costs, operators, outs
from .bits import storage_of
from .decompositions import ldexp, ways_to_decompose
from .failures import is_out_of_memory
from .items import TracedFloat, call_with_items, item_of
from .lines import ForwardLines, TorchCall, users_line
from .on_the_cpu import OnTheCpu
from .operators import Kind
from .scaled import FAST_ACCUMULATION
from .settings import Allowed, allowed_now
from .twins import Twins

aten: Any = torch.ops.aten

MOST_COST = 1 << 28
"""In values that one tape makes. They are all held while it is recorded, and again in float64."""
_MOST_STEPS = 1 << 20  # Each takes about a kilobyte.
_COST_OF_A_STEP = 128  # So that a loop in Python counts, however small its tensors.
_COST_OF_AN_INPUT = 4  # for each value, which is drawn, sent twice and graded
_LEAVE_TORCH = {"numpy", "__array__", "tolist", "item", "__float__", "data_ptr", "__dlpack__"}


class TooCostly(UsageError):
    """The tape has grown past its limit, by at least the factor `excess`."""

    def __init__(self, reason: str, excess: float = 1) -> None:
        super().__init__(reason)
        self.excess = excess


class Slot(int):
    """Stands for a tensor among a step's arguments."""

    def __repr__(self) -> str:
        return f"#{self:d}"


class StepRole(enum.Enum):
    """What a step is there for."""

    REFERENCE = enum.auto()
    """The reference ran it."""
    HELD = enum.auto()
    """A copy that keeps its true value in the disturbed reruns."""
    ERROR = enum.auto()
    """It adds its second operand, an error that is zero in the truth, to its first."""


@dataclass(eq=False)
class Step:
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    reads: list[Slot]
    makes: list[Slot | None]
    is_backward: bool
    line: str
    """The user's, if the operator is one that may be refused, with the one that it is a step of."""
    role: StepRole = StepRole.REFERENCE
    allowed: Allowed = field(default_factory=Allowed)
    """For a product, what torch's settings allowed when it ran."""
    accumulates_fast: bool = False
    """For a product in float8, whether its whole sum may stay in the tensor cores."""
    call: TorchCall | None = None
    part_of: Any = None
    """The operator that it is a step of, if any."""

    def __post_init__(self) -> None:
        self.name = operators.name_of(self.op)
        self.made = [slot for slot in self.makes if slot is not None]
        """Its results that are tensors."""


def mapped(function: Callable[[Any], Any], kind: type, tree: Any) -> Any:
    """An operator's arguments, with `function` applied to each one of that kind."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, (list, tuple)):
        return [mapped(function, kind, item) for item in tree]
    if isinstance(tree, dict):
        return {key: mapped(function, kind, item) for key, item in tree.items()}
    return tree


class Tape(TorchDispatchMode):
    """`is_on_cuda` says where the example lies. The tape itself is recorded on the CPU."""

    def __init__(self, *, is_on_cuda: bool, most_made: int = MOST_COST) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_on_cuda, self._most_made = is_on_cuda, most_made
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        """Each slot's. They are held, so that no other takes the address."""
        self.inputs: dict[str, Slot] = {}
        self.constants: dict[Slot, Tensor] = {}
        """The tensors that the reference brought along, as they were when first read."""
        self.cost = self._cost_of_inputs = 0
        self.follows_values = False
        """Whether other floats might have taken the reference another way."""
        self.is_backward = False
        self._slots: dict[object, Slot] = {}
        # These hold storages, so that what is written through a view reaches its base.
        self._varying: set[int] = set()  # They depend on the floats among the inputs.
        self._written: set[int] = set()
        self._left_torch: set[int] = set()
        self._before_relu: dict[object, Tensor] = {}
        self._twins = Twins(self._record)
        self._hooks: list[RemovableHandle] = []
        self.lines = ForwardLines()
        self._outermost: Any = None  # the operator whose steps are being recorded
        self.has_items = False
        """Whether the reference has taken a float out with `.item()`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing it takes seconds.

    def add_input(self, name: str, tensor: Tensor) -> None:
        self.inputs[name] = self._added(tensor)
        self.cost += _COST_OF_AN_INPUT * tensor.numel()
        self._cost_of_inputs += _COST_OF_AN_INPUT * tensor.numel()
        if tensor.is_floating_point():
            self._varying.add(storage_of(tensor))

    def slot_of(self, tensor: Tensor) -> Slot:
        """Of a result."""
        if isinstance(tensor, TracedFloat):
            raise UsageError("the reference returns a float from .item(): return its tensor")
        return self._slot_of(tensor)

    def _slot_of(self, tensor: Tensor) -> Slot:
        if (slot := self._slots.get(_place(tensor))) is None:
            slot = self._added(tensor)
            self.constants[slot] = tensor.detach().clone()
        return slot

    def has_written_to(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._written

    def has_left_torch(self, tensor: Tensor) -> bool:
        """Whether Python has read its values."""
        return storage_of(tensor) in self._left_torch

    def note_leaving(self, tensor: Tensor) -> None:
        self._left_torch.add(storage_of(tensor))

    def depends_on_floats(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._varying

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _Watch(self), self:
            yield

    def hook(self, tensor: Tensor, on_gradient: Callable[[Tensor], Tensor | None]) -> None:
        """Lets a function see or replace the tensor's gradient, until the tape is closed."""
        self._hooks.append(tensor.register_hook(on_gradient))  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """Frees the tensors. Python's collector cannot see a cycle through autograd's hooks."""
        for hook in self._hooks:
            hook.remove()
        self.tensors.clear()
        del self._twins  # It refers back to this tape.

    def held(self, tensor: Tensor) -> Tensor:
        """A copy that the reruns do not disturb."""
        copy = tensor.clone()
        self.steps[-1].role = StepRole.HELD
        return copy

    def with_error(self, tensor: Tensor, error: Tensor) -> Tensor:
        """Their sum, of which the truth needs only the first."""
        total = tensor + error.to(tensor.dtype)
        self.steps[-1].role = StepRole.ERROR
        return total

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.relu.default or op is aten.relu_.default:
            return self._relu(args[0], in_place=op is aten.relu_.default)
        if op is aten.threshold_backward.default:
            args = [args[0], self._before_relu.get(_place(args[1]), args[1]), *args[2:]]
        if outs.plain_form(op):
            with self:
                return outs.write_to_outs(op, args, kwargs)
        if op is aten.resize_.default and not args[0].numel():  # It is then a fresh tensor.
            return op(*args, **kwargs)
        if op is aten.resize_.default and list(args[0].shape) == list(args[1]):
            return args[0]
        if op is aten.view.dtype:
            return self._twins.view(*args)
        if op is operators.REINTERPRET:
            return self._twins.copy(*args)
        if op is aten.frexp.Tensor:
            return self._frexp(args[0])
        if op is aten.copy_.default and isinstance(args[1], Tensor):
            with self:  # Its cast is a step of its own, since that may be a decision.
                args = [args[0], args[1].to(args[0].dtype), *args[2:]]
        is_unknown = operators.kind_of(op) is Kind.UNKNOWN
        if is_unknown and (result := self._decomposed(op, args, kwargs)) is not NotImplemented:
            return result
        result = self._record(op, args, kwargs)
        if op._schema.is_mutable and isinstance(args[0], Tensor):
            self._twins.pass_on(args[0])
        return result

    def _decomposed(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """NotImplemented if no steps stand for it. It then raises its own error, or is refused."""
        outer, self._outermost = self._outermost, self._outermost or op
        try:
            for decompose in ways_to_decompose(op):
                with self:
                    if (result := decompose(*args, **kwargs)) is not NotImplemented:
                        return result
        except (RuntimeError, TypeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
        finally:
            self._outermost = outer
        return NotImplemented

    def _frexp(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Only the exponent is a decision. The mantissa keeps the noise of x."""
        _, exponent = self._record(aten.frexp.Tensor, [x], {})
        with self:
            return ldexp(x, -exponent), exponent

    def _relu(self, x: Tensor, *, in_place: bool) -> Tensor:
        """Its backward pass looks at its output, whose zeros would all be kinks. So it is shown
        the input."""
        with self:
            before = x.clone()
            y = x.clamp_(min=0) if in_place else before.clamp(min=0)
        self._before_relu[_place(y)] = before
        return y

    def _record(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], function: Any = None
    ) -> Any:
        """Runs the operator, or `function` in its place, as one step."""
        if foreseen := costs.values_foreseen(op, args):
            self._require_affordable(self.cost + costs.cost_of(op, args, foreseen))
        reads: list[Slot] = []

        def read(tensor: Tensor) -> Slot:
            reads.append(self._slot_of(tensor))
            return reads[-1]

        slot_args, slot_kwargs = mapped(read, Tensor, (args, kwargs))
        try:
            result = (function or op)(*args, **kwargs)
        except NotImplementedError:
            types = dict.fromkeys(str(self.tensors[slot].dtype) for slot in reads)
            types |= dict.fromkeys(filter(None, [str(kwargs.get("dtype") or "")]))
            words = f"torch cannot run {op} on a CPU with {' and '.join(types)}"
            raise UsageError(f"{words}{self._origin()}") from None
        parts = result if isinstance(result, (list, tuple)) else [result]
        makes = [self._added(part) if isinstance(part, Tensor) else None for part in parts]
        line = self._origin() if operators.kind_of(op) is Kind.UNKNOWN else ""
        step = Step(op, slot_args, slot_kwargs, reads, makes, self.is_backward, line)
        step.call, step.part_of = self.lines.call(), self._outermost
        self.steps.append(step)
        if operators.kind_of(op) is Kind.PRODUCT:
            step.accumulates_fast = FAST_ACCUMULATION.get()
            step.allowed = allowed_now(
                args[0].dtype,
                is_convolution="convolution" in step.name,
                is_on_cuda=self._is_on_cuda,
            )

        storages = [storage_of(self.tensors[slot]) for slot in step.made]
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            self._written.update(storages)
        if any(self.depends_on_floats(self.tensors[slot]) for slot in reads):
            self._varying.update(storages)
            self.follows_values |= self._reads_floats(step)
        self._count_cost(step, args)
        return result

    def _origin(self) -> str:
        """Where the step that is running comes from, as the end of a sentence."""
        return (f", in {self._outermost}" if self._outermost else "") + self.lines.current()

    def _reads_floats(self, step: Step) -> bool:
        """Whether the step hands Python a value or a shape that depends on the floats."""
        if step.name != "index":
            return operators.reads_values(step.op)
        indices = (self.tensors[slot] for slot in step.reads[1:])
        return any(index.dtype == torch.bool and self.depends_on_floats(index) for index in indices)

    def _count_cost(self, step: Step, args: Sequence[Any]) -> None:
        self.cost += _COST_OF_A_STEP
        if not step.op.is_view and step.made:
            values = sum(self.tensors[slot].numel() for slot in step.made)
            self.cost += costs.cost_of(step.op, args, values)
        if len(self.steps) > _MOST_STEPS:
            raise TooCostly(f"the reference takes over {_MOST_STEPS:,} steps{self.lines.current()}")
        self._require_affordable(self.cost)

    def _require_affordable(self, cost: int) -> None:
        if (made := cost - self._cost_of_inputs) > self._most_made:
            limit = f"the reference makes over {self._most_made:,} values, which is the limit"
            raise TooCostly(limit, made / self._most_made)

    def _added(self, tensor: Tensor) -> Slot:
        self._slots[_place(tensor)] = slot = Slot(len(self.tensors))
        self.tensors.append(tensor)
        return slot


class _Watch(OnTheCpu):
    """Notices the values that leave torch, which the tape cannot follow but for `.item()`."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        self._tape.lines.note()
        if name in _LEAVE_TORCH:
            self._tape.note_leaving(args[0])
        if name in _LEAVE_TORCH and self._tape.depends_on_floats(args[0]):
            self._tape.follows_values = True
            if args[0].is_floating_point() and name == "item":
                self._tape.has_items = True
                return item_of(args[0])
            if args[0].is_floating_point():
                raise UsageError(
                    f"the reference cannot be traced: .{name}() leaves torch{users_line()}"
                )
        return super().__torch_function__(function, types, args, kwargs)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._tape.has_items:
            return call_with_items(function, args, kwargs)
        return function(*args, **kwargs)


def _place(tensor: Tensor) -> object:
    """Autograd wraps what it saves anew, so a tensor is known by its memory."""
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()
    return storage_of(tensor), view
