"""Records the operators that a PyTorch function runs, forward and backward."""

from __future__ import annotations

import hashlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from parity.errors import UsageError

from . import operators

aten: Any = torch.ops.aten
_LEAVE_TORCH = ("numpy", "__array__", "tolist", "item", "__float__", "data_ptr", "__dlpack__")


class Slot(int):
    """Stands for a tensor among an operator's arguments."""

    def __repr__(self) -> str:
        return f"#{self:d}"


@dataclass
class Step:
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    reads: list[Slot]
    makes: list[Slot | None]
    is_backward: bool
    line: str


def mapped(function: Callable[[Any], Any], kind: type, tree: Any) -> Any:
    """An operator's arguments are nested in lists and dicts alone."""
    if isinstance(tree, (list, tuple)):
        return [mapped(function, kind, item) for item in tree]
    if isinstance(tree, dict):
        return {key: mapped(function, kind, item) for key, item in tree.items()}
    return function(tree) if isinstance(tree, kind) else tree


class Tape(TorchDispatchMode):
    """With `decomposed`, an operator of several steps is recorded as those steps."""

    def __init__(self, inputs: Sequence[torch.Tensor], *, decomposed: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.tensors: list[torch.Tensor] = []
        """Each slot's. They are held, so that no other takes the address."""
        self.constants: dict[Slot, torch.Tensor] = {}
        self.is_backward, self._decomposed, self._slots = False, decomposed, dict[Any, Slot]()
        self.inputs = list(map(self.added, inputs))
        self._before_relu: dict[object, torch.Tensor] = {}
        self.varying = set(self.inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing it takes seconds.

    def slot_of(self, tensor: torch.Tensor) -> Slot:
        if (slot := self._slots.get(_place(tensor))) is None:
            self.constants[slot := self.added(tensor)] = tensor.detach().clone()
        return slot

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._decomposed and op is aten.threshold_backward.default:
            args = [args[0], self._before_relu.get(_place(args[1]), args[1]), *args[2:]]
        if self._decomposed and op in (aten.relu.default, aten.relu_.default):
            with self:  # Its backward pass looks at its output, whose zeros would all be kinks.
                kept = args[0].clone()
                made = kept.clamp(min=0) if op is aten.relu.default else args[0].clamp_(min=0)
            self._before_relu[_place(made)] = kept
            return made
        if self._decomposed and operators.kind_of(op) == operators.UNKNOWN:
            for steps in filter(None, (op.decompose, _decompositions().get(op))):
                with self:
                    if (made := steps(*args, **kwargs)) is not NotImplemented:
                        return made
        reads: list[Slot] = []

        def read(tensor: torch.Tensor) -> Slot:
            reads.append(self.slot_of(tensor))
            return reads[-1]

        given, made = mapped(read, torch.Tensor, (args, kwargs)), op(*args, **kwargs)
        results = made if isinstance(made, (list, tuple)) else [made]
        makes = [self.added(one) if isinstance(one, torch.Tensor) else None for one in results]
        is_known = not self._decomposed or operators.kind_of(op) != operators.UNKNOWN
        line = "" if is_known else _line()
        self.steps.append(Step(op, given[0], given[1], reads, makes, self.is_backward, line))
        if not self.varying.isdisjoint(reads):
            self.varying.update(slot for slot in makes if slot is not None)
        return made

    @contextmanager
    def recording(self) -> Iterator[None]:
        tape = self

        class Watch(TorchFunctionMode):
            def __torch_function__(
                self, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                name = getattr(func, "__name__", "")
                is_float = name in _LEAVE_TORCH and args[0].is_floating_point()
                if is_float and tape._slots.get(_place(args[0])) in tape.varying:
                    raise UsageError(
                        f"the reference cannot be traced: .{name}() leaves torch{_line()}"
                    )
                return _on_the_cpu(func, args, kwargs or {})

        with Watch(), self:
            yield

    def digest(self, results: Sequence[torch.Tensor]) -> str:
        """Of all that the results depend on, beside the inputs."""
        own = hashlib.sha256(
            repr([(s.op.__name__, s.args, s.kwargs, s.makes) for s in self.steps]).encode()
        )
        own.update(repr([*map(self.slot_of, results), torch.__version__]).encode())
        for constant in self.constants.values():
            own.update(repr((constant.dtype, constant.shape)).encode())
            own.update(constant.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
        return own.hexdigest()

    def cost(self) -> int:
        """In values that are made, of which 64 products count as one."""
        total = 4 * sum(self.tensors[slot].numel() for slot in self.inputs)  # to send and to grade
        for step in (step for step in self.steps if not step.op.is_view):
            made = sum(self.tensors[slot].numel() for slot in step.makes if slot is not None)
            total += made
            if operators.kind_of(step.op) == operators.PRODUCT:
                shapes = mapped(lambda slot: self.tensors[slot].shape, Slot, step.args)
                total += made * operators.terms(step.op, shapes, made) // 64
        return total

    def added(self, tensor: torch.Tensor) -> Slot:
        self._slots[_place(tensor)] = slot = Slot(len(self.tensors))
        self.tensors.append(tensor)
        return slot


def _on_the_cpu(function: Any, args: Any, kwargs: Any) -> Any:
    """A reference that was written for a GPU names it, or holds constants that lie there."""

    def moved(one: Any) -> Any:
        if isinstance(one, torch.Tensor) and not one.is_cpu:
            with _disable_current_modes():
                return one.cpu()
        is_gpu = isinstance(one, (str, torch.device)) and str(one).partition(":")[0] == "cuda"
        return "cpu" if is_gpu else one

    if torch.cuda.is_initialized() or "device" in kwargs or function is torch.Tensor.to:  # type: ignore[no-untyped-call]
        args, kwargs = tree_map(moved, (args, kwargs))
    return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


def _place(tensor: torch.Tensor) -> object:
    """Autograd wraps what it saves anew, so a tensor is known by its memory."""
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _line() -> str:
    """The user's own, that is running now."""
    ours = tuple(
        str(Path(file).resolve().parent) for file in (torch.__file__, Path(__file__).parent)
    )
    for frame in reversed(traceback.extract_stack()):
        if frame.name == "_results":
            return ", in its backward pass"
        if not str(Path(frame.filename).resolve()).startswith(ours):
            return f", at {Path(frame.filename).name} line {frame.lineno}: {frame.line}"
    return ""


def _var_mean(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    wide, axes = x.to(torch.promote_types(x.dtype, torch.float32)), dim or list(range(x.ndim))
    mean = wide.mean(axes, keepdim=True)
    count = x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    variance = ((wide - mean) * (wide - mean)).sum(axes, keepdim=keepdim) / max(count, 0)
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


def _softmax(x: Any, dim: int, to_float: bool, *, log: bool = False) -> Any:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    gaps = wide - wide.amax(dim, keepdim=True)
    total = (shares := gaps.exp()).sum(dim, keepdim=True)
    y = gaps - total.log() if log else shares / total
    return y if to_float else y.to(x.dtype)


@cache
def _decompositions() -> dict[Any, Any]:
    from torch._decomp import decomposition_table

    own = {op: steps for op, steps in decomposition_table.items() if not operators.is_random(op)}
    return own | {
        aten._softmax.default: _softmax,
        # A row that is masked as a whole is then NaN, and so is excused.
        aten._safe_softmax.default: lambda x, dim, dtype=None: _softmax(x, dim, False),
        aten._log_softmax.default: partial(_softmax, log=True),
        aten.var_mean.correction: _var_mean,
        aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
        torch.ops.prims.var.default: lambda x, dims, correction=1: _var_mean(
            x, dims, correction=correction
        )[0],
        aten.std.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt(),
    }
