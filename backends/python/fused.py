"""Calls a user's kernel as its reference is called: on the example's values, by position."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backend import Array, Backend, Call, Failed, Function, Unsupported

from .arrays import Arrays, JaxArrays, TorchArrays, from_tensor


def flattened(outputs: Any) -> list[Any]:
    """torch's cells return (y, (h, c))."""
    if not isinstance(outputs, (tuple, list)):
        return [] if outputs is None else [outputs]
    return [array for part in outputs for array in flattened(part)]


@contextmanager
def seeded(torch: Any) -> Iterator[None]:
    """So that every worker draws the same weights when it imports a file."""
    states = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def state_of(module: Any) -> dict[str, Any]:
    """A module's parameters and buffers."""
    if not hasattr(module, "named_parameters"):
        return {}
    return dict([*module.named_parameters(), *module.named_buffers()])


@contextmanager
def holding(module: Any, names: Sequence[str], values: Sequence[Any]) -> Iterator[list[Any]]:
    """Gives it these for its own tensors: of the same names, or else in their order."""
    own = state_of(module)
    held = [own[name] for name in names] if own.keys() >= set(names) else list(own.values())
    if [one.shape for one in held] != [one.shape for one in values]:
        raise Failed(f"its parameters are not the reference's {', '.join(names[:6])}")
    before = [one.data for one in held]
    try:
        for one, value in zip(held, values):
            one.data = value
        yield held
    finally:
        for one, value in zip(held, before):
            one.data = value


def leaf_of(torch: Any, tensor: Any) -> Any:
    """What has the tensor's gradient. The tensor keeps its memory, and may be written to."""
    leaf = torch.full_like(tensor, -0.0).requires_grad_()
    tensor.add_(leaf)
    return leaf


def gradients(torch: Any, pairs: Sequence[tuple[Any, Any]], leaves: Sequence[Any]) -> list[Any]:
    """`autograd.grad` would import sympy, to check the cotangents' shapes."""
    ys, dys = zip(*pairs)
    run = torch.autograd.graph._engine_run_backward
    return list(run(ys, dys, False, False, tuple(leaves), True, accumulate_grad=False))


class Fused:
    """`call.form` has the names and types: see `parity.references`."""

    def __init__(
        self,
        arrays: Arrays,
        call: Call,
        function: Function,
        gradient: Function | None,
        backend: Backend,
        module: Any,
    ) -> None:
        self._arrays, self._call, self._form, self._backend = arrays, call, call.form, backend
        self._function, self._gradient, self._module = function, gradient, module

    def __call__(self, **named: Any) -> list[Array]:
        form, tensors = self._form, {k: v for k, v in named.items() if isinstance(v, np.ndarray)}
        before = {name: array.copy() for name, array in tensors.items()}
        with self._arrays.setting(replace(self._call, dtype=form["widest"], out_dtype="")):
            given = {**named, **{name: self._given(name, array) for name, array in tensors.items()}}
            made = self._results(given)
            got = {
                name: self._taken(name, one).copy() for name, one in made.items() if one is not None
            }
        if lacking := [name for name in form["wanted"] if name not in got]:
            raise Unsupported(f"it gives no {' or '.join(lacking)}")
        # An input may hold any of the results, and not only those that are wanted.
        for name, array in tensors.items():
            if array.tobytes() != before[name].tobytes():
                is_own = name in (*form["written"], *form["state"])
                if is_own or any(
                    array.tobytes() == y.astype(array.dtype).tobytes() for y in got.values()
                ):
                    array[...] = before[name]
        return [got[name] for name in form["wanted"]]

    def _results(self, given: dict[str, Any]) -> dict[str, Any]:
        form, is_forward = self._form, self._call.direction == "forward"
        state = form["state"] if state_of(self._module) else {}
        if not state and given.get("parameters"):
            raise Unsupported(
                "it is no module, so the reference's parameters cannot be changed in it"
            )
        dys = [given[name] for name in self._call.cotangents]
        with holding(
            self._module, list(state.values()), [given[name].contiguous() for name in state]
        ) as held:
            if is_forward:
                return self._forward(given, interleaved=True)
            if self._gradient:
                outputs = self._forward(
                    {
                        k: self._arrays.copy(v) if k in form["types"] else v
                        for k, v in given.items()
                    },
                    interleaved=True,
                )
                y, arguments = tuple(outputs.values()), [given[name] for name in form["arguments"]]
                made = self._gradient(
                    *arguments, y if y[1:] else y[0], tuple(dys) if dys[1:] else dys[0]
                )
                every = made if isinstance(made, (tuple, list)) else [made]
                names = form["arguments"] if len(every) == len(arguments) else form["varied"]
                return {f"d{name}": dx for name, dx in zip(names, every) if name in form["varied"]}
            if isinstance(self._arrays, TorchArrays):
                return self._by_torch(given, dict(zip(state, held)), dys)
            if not isinstance(self._arrays, JaxArrays):
                raise Unsupported("no gradient was given: add grad=g, or say --direction forward")
            names = [name for name in form["varied"] if name in form["arguments"]]

            def forward(varied: Any) -> Any:
                outputs = self._forward({**given, **dict(zip(names, varied))}, interleaved=False)
                return tuple(outputs[name] for name in self._call.outputs)

            dxs = self._arrays.differentiated(forward, [given[name] for name in names], tuple(dys))
            return {f"d{name}": dx for name, dx in zip(names, dxs)}

    def _by_torch(
        self, given: dict[str, Any], held: Mapping[str, Any], dys: list[Any]
    ) -> dict[str, Any]:
        import torch

        with torch.enable_grad():
            leaves = {
                k: leaf_of(torch, given[k])
                for k in self._form["varied"]
                if k in self._form["arguments"]
            }
            leaves |= {
                k: one for k, one in held.items() if k in self._form["varied"] and one.requires_grad
            }
            outputs = self._forward(given, interleaved=True)
            if loose := [
                name
                for name in self._call.outputs
                if not getattr(outputs[name], "requires_grad", False)
            ]:
                raise Unsupported(
                    f"autograd cannot follow its {loose[0]}: add grad=g, say --direction forward, "
                    "or detach that in the reference"
                )
            pairs = [
                (outputs[name], dy.reshape(outputs[name].shape))
                for name, dy in zip(self._call.outputs, dys)
            ]
            dxs = gradients(torch, pairs, list(leaves.values()))
        return outputs | {f"d{name}": dx for name, dx in zip(leaves, dxs)}

    def _forward(self, given: Mapping[str, Any], *, interleaved: bool) -> dict[str, Any]:
        form, arguments = self._form, [given[name] for name in self._form["arguments"]]
        later = None
        if interleaved and self._backend.interleaves:  # Its own values, moved, keep to any range.
            tensors = [name in form["types"] for name in form["arguments"]]
            later = [
                self._arrays.copy(a) if is_tensor else a for a, is_tensor in zip(arguments, tensors)
            ]
            first = later[at := tensors.index(True)]
            later[at] = first.reshape(-1)[
                np.roll(np.arange(np.prod(first.shape, dtype=int)), 7)
            ].reshape(first.shape)
        outputs = flattened(self._function(*arguments))
        if later:
            self._function(*later)
        outputs += [given[name] for name in form["written"]] * (len(outputs) < len(form["outputs"]))
        if len(outputs) != len(form["outputs"]):
            raise Failed(
                f"it gives {len(outputs)} tensors, for the reference's {len(form['outputs'])}"
            )
        return dict(zip(form["outputs"], outputs))

    def _given(self, name: str, array: Array) -> Any:
        dtype = self._form["types"][name]
        return self._arrays.given(
            array, replace(self._call, dtype=dtype if "float" in dtype else "float32", out_dtype="")
        )

    def _taken(self, name: str, result: Any) -> Array:
        """Integers and booleans may come in any such type."""
        if "float" in (dtype := self._form["results"][name]):
            return self._arrays.taken(result, replace(self._call, dtype=dtype, out_dtype=dtype))
        if "float" in str(getattr(result, "dtype", "float")):
            raise Failed(
                f"wrong type: it returned {getattr(result, 'dtype', type(result))} for {dtype}"
            )
        if isinstance(self._arrays, TorchArrays):
            import torch

            result = from_tensor(torch, result)
        return np.asarray(result, np.int64)
