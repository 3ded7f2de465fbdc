"""A user's PyTorch reference and example, as a worker hosts them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from parity.backend import Array, Backend, Function, Provenance
from parity.errors import UsageError

from .. import host
from ..python import fused
from ..python.arrays import from_tensor
from ..python.file import loaded
from ..python.signatures import parameters_of

Message = tuple[dict[str, Any], list[Array]]


class Tracer(Backend):
    """Its requests carry `values`: an input's name and type, for each array or plain `value`."""

    def __init__(
        self, options: Mapping[str, Any], reference: Any = None, example: Any = None
    ) -> None:
        self._torch = torch = host.imported("torch", host.TORCH)
        self.provenance = Provenance("torch", str(torch.__version__))
        with fused.seeded(torch):
            self._reference = loaded(options["reference"]) if reference is None else reference
            self._example = example if "inputs" not in options else loaded(options["inputs"])
            if isinstance(self._reference, type):
                self._reference = self._reference()

    def answer(self, header: Mapping[str, Any], arrays: Iterator[Array]) -> Message:
        with ExitStack() as stack:
            stack.callback(self._torch.set_num_threads, self._torch.get_num_threads())
            self._torch.set_num_threads(1)
            reply: Message = getattr(self, f"_{header['ask']}")(header, arrays)
            return reply

    def _describe(self, header: Mapping[str, Any], arrays: Iterator[Array]) -> Message:
        """The example's sizes, the reference's names for its arguments, and its own tensors."""
        own = parameters_of(self._example) if callable(self._example) else []
        sizes = {p.name: p.default for p in own if type(p.default) is int and p.default > 0}
        names = [
            p.name for p in parameters_of(self._reference) if p.kind <= p.POSITIONAL_OR_KEYWORD
        ]
        state = fused.state_of(self._reference)
        values, made = self._sent(list(state.values()))
        return {"sizes": sizes, "names": names, "state": list(state), "values": values}, made

    def _example_at(self, header: Mapping[str, Any], arrays: Iterator[Array]) -> Message:
        with self._seeded():
            made = self._example(**header["sizes"]) if callable(self._example) else self._example
        values, sent = self._sent(made if isinstance(made, (tuple, list)) else [made])
        return {"values": values}, sent

    def _trace(self, header: Mapping[str, Any], arrays: Iterator[Array]) -> Message:
        """What it gives, and the cotangents that it was given. `exact` counts the cost."""
        tape, _, results, dys = self._recorded(header, list(arrays), decomposed=header["exact"])
        floats = [y.float().isfinite() for y in results[: len(dys)] if y.numel()]
        reply = {
            "outputs": [(_type(y), y.shape, dy is not None) for y, dy in zip(results, dys)],
            "gradients": [dx is not None for dx in results[len(dys) :]],
            "written": self._written,
            "digest": tape.digest([one for one in results if one is not None]),
            "cost": tape.cost(),
            "steps": len(tape.steps),
            "finite": min((float(own.float().mean()) for own in floats), default=1),
        }
        return reply, [from_tensor(self._torch, dy) for dy in dys if dy is not None]

    def _bound(self, header: Mapping[str, Any], arrays: Iterator[Array]) -> Message:
        """For each output and gradient: the truth, the allowance, and what the reference gives."""
        from .replay import Replay

        given = list(arrays)
        written = self._recorded(header, given, decomposed=False)[2]
        tape, inputs, results, _ = self._recorded(header, given, decomposed=True)
        kept = [(a, b) for a, b in zip(results, written) if b is not None]
        results = [self._torch.zeros_like(b) if a is None else a for a, b in kept]
        with self._torch.no_grad():
            replay = Replay(tape, inputs, results, alike=header["alike"])
            del tape
            parts = zip(replay.truth, replay.allowances(header["runs"]), (b for _, b in kept))
            found = [one.detach().double().numpy() for part in parts for one in part]
        return {"coarse": replay.is_coarse, "ties": replay.has_ties}, found

    def _recorded(
        self, header: Mapping[str, Any], arrays: Sequence[Array], *, decomposed: bool
    ) -> Any:
        """The tape, its inputs, the outputs and then the gradients, and each output's cotangent."""
        from torch.nn.attention import SDPBackend, sdpa_kernel

        from .tape import Tape

        torch, values, rest = self._torch, header["values"], iter(arrays)
        given = [
            self._tensor(next(rest), own) if "dtype" in own else own["value"] for own in values
        ]
        tensors = [one for one in given if torch.is_tensor(one)]
        before, count = [one.clone() for one in tensors], len(given) - len(header["state"])
        tape = Tape(tensors, decomposed=decomposed)
        with ExitStack() as stack:
            if decomposed:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(torch.set_grad_enabled(any(own.get("grad") for own in values)))
            state = stack.enter_context(
                fused.holding(self._reference, header["state"], given[count:])
            )
            leaves = [
                fused.leaf_of(torch, t) for t, own in zip(given[:count], values) if own.get("grad")
            ]
            leaves += [t for t, own in zip(state, values[count:]) if own.get("grad")]
            versions = [one._version if torch.is_tensor(one) else 0 for one in given[:count]]
            with tape.recording():
                outputs = fused.flattened(_results(self._reference, *given[:count]))
            if odd := [one for one in outputs if not torch.is_tensor(one)]:
                raise UsageError(f"the reference must return tensors, not {type(odd[0]).__name__}")
            places = {one.untyped_storage().data_ptr() for one in outputs}
            self._written = [
                at
                for at, (one, version) in enumerate(zip(given, versions))
                if torch.is_tensor(one)
                and one._version != version
                and one.untyped_storage().data_ptr() not in places
            ]
            outputs += [given[at] for at in self._written]
            random = np.random.default_rng(header["seed"])
            dys = [self._cotangent(y, random, header) if y.requires_grad else None for y in outputs]
            pairs = [(y, dy) for y, dy in zip(outputs, dys) if dy is not None]
            tape.inputs += [tape.added(dy) for _, dy in pairs]
            gradients, tape.is_backward = [None] * len(leaves), True
            if pairs:
                with tape.recording():
                    gradients = _results(fused.gradients, torch, pairs, leaves)
        return tape, [*before, *(dy for _, dy in pairs)], [*outputs, *gradients], dys

    def _cotangent(self, y: Any, random: np.random.Generator, header: Mapping[str, Any]) -> Any:
        dy = np.full(y.shape, 0.37) if header["constant_dy"] else random.standard_normal(y.shape)
        return self._torch.tensor(dy).to(y.dtype)

    def _tensor(self, array: Array, own: Mapping[str, Any]) -> Any:
        torch = self._torch
        bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
        dense = bits.view(getattr(torch, own["dtype"]))
        if not own.get("strides"):
            return dense
        return torch.empty_strided(dense.shape, own["strides"], dtype=dense.dtype).copy_(dense)

    def _sent(self, items: Sequence[Any]) -> tuple[list[dict[str, Any]], list[Array]]:
        torch, values, arrays = self._torch, [], []
        for item in items:
            item = torch.from_numpy(item) if isinstance(item, np.ndarray) else item
            if torch.is_tensor(item):
                is_plain = item.is_contiguous() or 0 in item.stride()
                own = {"grad": item.requires_grad, "strides": None if is_plain else item.stride()}
                device = "" if item.is_cpu else str(item.device)
                values.append({"dtype": _type(item), "device": device, **own})
                arrays.append(from_tensor(torch, item.detach().contiguous()))
            elif all(isinstance(one, (int, float, str)) for one in fused.flattened(item)):
                values.append({"value": item})
            else:
                raise UsageError(f"an example holds tensors and numbers, not {type(item).__name__}")
        return values, arrays

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """torch's own normal numbers depend on the CPU."""
        torch, random = self._torch, np.random.default_rng(0)

        class Portable(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined, misc]
            def __torch_function__(
                self, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                made = func(*args, **(kwargs or {}))
                if func in (torch.randn, torch.randn_like):
                    made.data.copy_(torch.tensor(random.standard_normal(made.shape)))
                return made

        with fused.seeded(torch), Portable():
            yield


def _results(function: Function, *arguments: Any) -> Any:
    """Marks where the user's own code begins, for a message."""
    return function(*arguments)


def _type(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
