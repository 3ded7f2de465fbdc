"""Finds a C function's form by calling it, in a child process that may crash. It never guesses.

Pointers and counts travel in other registers than floats do, so one call can fill both kinds.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import resource
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backend import Absent, Array, Failed
from parity.layout import aligned

from .forms import Form, usual
from .registers import mapped, widest_register

LENGTH, UNWRITTEN = 64, 0xA5
_INPUTS = (-7, -0.7, -0.1, 0.1, 0.7, 2.3, 7)
_SECONDS, _REGISTERS, _BLOCK = 10, 8, 16


def found(address: int, given: Form | None, lanes: int | None, *, derivative: bool) -> Form:
    """Completes what the options say. Raises Failed with what it cannot tell."""
    if given and given.is_array:
        return given
    form = given or Form(usual(array=False, derivative=derivative))
    # A function of numbers ignores the integer registers. To any other, 64 is a bad pointer.
    fillings = [[LENGTH] * n + [0] * (_REGISTERS - n) for n in range(2, _REGISTERS + 1)]
    ending = _apart(lambda: [_call(address, words, 0.5) for words in fillings])
    if ending == signal.SIGILL and lanes:
        raise Absent("it needs an instruction set that this CPU lacks")
    if not isinstance(ending, signal.Signals):
        outcome = _apart(lambda: _of_numbers(address, form, lanes, is_declared=bool(given)))
    elif lanes and lanes > 1 and not given:
        raise Failed(
            f"it uses a pointer, as where {lanes} lanes fill more than one register and are "
            "returned in memory: name a variant that fits, such as _ZGVbN4v_ or _ZGVdN8v_ for "
            "floats. For a function of arrays, leave out lanes="
        )
    elif given or lanes:
        raise Failed("it takes pointers, not numbers: give their order, as in args=n+y+x")
    else:
        outcome = _apart(lambda: _of_arrays(address, derivative))
    if isinstance(outcome, Form):
        return outcome
    if isinstance(outcome, signal.Signals):
        outcome = _cannot_tell(f"it crashed ({signal.strsignal(outcome)})", derivative)
    raise outcome


def extent(out: Array) -> int:
    """The bytes up to the last one that was written."""
    written = np.flatnonzero(out.view(np.uint8) != UNWRITTEN)
    return int(written[-1]) + 1 if written.size else 0


def _cannot_tell(seen: str, derivative: bool) -> Failed:
    advice = "grad_args=n+dx+x+dy" if derivative else "args=n+y+x, args=xy+n or args=x+y+n+alpha"
    order = ", ".join(usual(array=True, derivative=derivative))
    return Failed(
        f"a trial call cannot tell its form: called as f({order}), {seen}. "
        f"Give the order of its arguments, as in {advice}"
    )


def _apart(trial: Callable[[], Any]) -> Any:
    """What it returns or raises; or the signal that ended it."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.alarm(_SECONDS)
            try:
                outcome = trial()
            except Exception as error:
                outcome = error
            os.write(writing, pickle.dumps(outcome))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return pickle.loads(answer) if answer else signal.Signals(-code if code < 0 else signal.SIGABRT)


def _call(address: int, words: list[int], real: float) -> Any:
    # Both halves hold it, so that it is a like number as a float and as a double.
    double = np.full(2, real, np.float32).view(np.float64).item()
    types = [*[ctypes.c_void_p] * len(words), *[ctypes.c_double] * _REGISTERS]
    ctypes.CFUNCTYPE(None, *types)(address)(*words, *[double] * _REGISTERS)


def _of_arrays(address: int, derivative: bool) -> Form:
    args = usual(array=True, derivative=derivative)

    def output(word: int, real: float) -> Array:
        arrays = [aligned(64 * LENGTH, np.uint16) for _ in args[:-1]]
        for array in arrays:
            array[:] = np.resize([0x3F3F, 0x3F3F, 0x3F3F, 0x3F3F, *[0xBF3F] * 4], array.size)
        before, out = arrays[0].copy(), arrays[-1]
        out.view(np.uint8).fill(UNWRITTEN)
        _call(address, [*(a.ctypes.data for a in arrays), LENGTH, word, word, word], real)
        if any((array != before).any() for array in arrays[:-1]):
            raise _cannot_tell("it wrote to an input", derivative)
        return out

    out = output(1, 0.5)
    if not extent(out):
        raise _cannot_tell("it wrote no output", derivative)
    if (out != output(0, 3.0)).any():
        raise _cannot_tell("it read a further argument", derivative)
    # A gradient has its function's type. A faulty one could pass for another.
    if (width := round(extent(out) / LENGTH)) not in (2, 4, 8) and not derivative:
        raise _cannot_tell(f"it wrote {extent(out)} bytes for an n of {LENGTH}", derivative)
    return Form(args, width=None if derivative else width)


def _of_numbers(address: int, form: Form, lanes: int | None, *, is_declared: bool) -> Form:
    size, count = widest_register(), len(form.args)

    def outputs(x: Array, others: float = 0.5) -> Array:
        """For each row of x, a whole register's bytes."""
        rest = np.full(x.size, others, x.dtype)
        columns = [x.ravel()] * count + [rest] * max(0, 4 - count)
        return mapped(address, x.shape[1], columns).view(np.uint8).reshape(len(x), size)

    floats, doubles = (np.repeat(np.array(_INPUTS, t)[:, None], size // 4, 1) for t in ("f4", "f8"))
    doubles = doubles[:, : size // 8].copy()
    # A float is the low half of a double, so only a function of doubles sees the high half.
    mixed = doubles.copy()
    mixed.view(np.float32)[:, ::2] = 0.7
    width = 8 if len({row[:4].tobytes() for row in outputs(mixed)}) > 1 else 4
    x = doubles if width == 8 else floats
    y = outputs(x)
    if not is_declared and (y != outputs(x, 3.0))[:, :width].any():
        raise Failed("it reads a further argument: name it, as in args=x+alpha")
    first, given = y[:, :width], x.view(np.uint8)
    if (first == given[:, :width]).all() or (first == first[0]).all():
        return replace(form, lanes=lanes or 1, width=width)  # Such outputs show no lanes.

    # Past its own register, a function leaves its input or zeros.
    blocks = y.reshape(len(y), -1, _BLOCK), given.reshape(len(y), -1, _BLOCK)
    idle = (blocks[0] == blocks[1]).all(axis=(0, 2)) | (blocks[0] == blocks[0][0]).all(axis=(0, 2))
    register = _BLOCK << int(np.flatnonzero(~idle).max(initial=0)).bit_length()
    others = y[:, width:register].reshape(len(y), -1, width)
    is_vector = bool((others == first[:, None]).all(axis=(0, 2)).any())
    if (lanes or 1) == 1 and is_vector:
        raise Failed(
            f"it computes a whole register: say lanes={register // width}, or else kind=scalar"
        )
    if (lanes or 1) == 1:
        return replace(form, width=width)
    assert lanes is not None
    # A faulty lane can pass for the high half of a double, so the register's size decides.
    if register // lanes not in (2, 4, 8) or (register == _BLOCK and not is_vector and lanes > 2):
        has = register // width if is_vector else 1
        raise Failed(f"lanes={lanes}, but a trial call shows that it computes {has}")
    if is_vector and register // lanes != width and register // lanes != 2 and width == 4:
        raise Failed(f"lanes={lanes}, but a trial call shows that it computes {register // width}")
    return replace(form, lanes=lanes, width=register // lanes)
