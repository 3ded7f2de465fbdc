"""For every operator that a reference may use, the replay's truth is that operator in float64.

Torch's own samples of each operator drive this.
"""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from parity.errors import UsageError
from parity.references import messages
from parity_backends.references.oracle import Oracle

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAMPLES_OF_EACH, SHARES = 5, 4
WITHOUT_A_VALUE = ("empty", "new_empty", "resize")
# These read or write the memory beside their input, which a copy of it lacks.
OF_STORAGE = ("as_strided",)
CASTS = ("bfloat16", "half")  # The truth takes them as exact, in their gradients too.


def is_float(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float32


def as_a_reference(info, sample):
    """The operator as a function of the sample's tensors of floats, and those tensors."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))

    def reference(*tensors):
        given = iter(tensors)
        first, args, kwargs = tree_unflatten(
            [next(given) if is_float(x) else x for x in leaves], spec
        )
        results = tree_leaves(info.op(first, *args, **kwargs))
        return [torch.view_as_real(y) if y.is_complex() else y for y in results]

    return reference, [leaf for leaf in leaves if is_float(leaf)]


def replayed(reference, tensors):
    """The example as it was traced, with its truth. None if the reference is refused."""
    oracle = Oracle(reference, tensors, {})
    try:
        opened = oracle.answer(
            messages.Open(wants_gradients=None, holds={messages.ALL_SIZES: None})
        )
    except UsageError:
        return None
    if isinstance(opened, messages.Rejected):
        return None
    return opened, oracle.answer(messages.FindTruth(opened.example.sample)).results


def in_float64(reference, tensors, opened):
    """Each returned tensor and gradient by name, from torch itself."""
    interface, sample = opened.interface, opened.example.sample
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in tensors]
    results = dict(zip(interface.returned, reference(*(x.clone() for x in wide)), strict=True))
    if interface.gradients:
        inputs = dict(zip(interface.arguments, wide, strict=True))
        ys = [results[name] for name in interface.cotangents.values()]
        dys = [torch.from_numpy(sample.tensors[name]) for name in interface.cotangents]
        followed = [inputs[name] for name in interface.gradients.values()]
        dys = [dy.to(y.dtype) for y, dy in zip(ys, dys, strict=True)]
        gradients = torch.autograd.grad(ys, followed, dys)
        results |= dict(zip(interface.gradients, gradients, strict=True))
    return {name: y.detach().to_dense() for name, y in results.items()}


def differences(info):
    """Yields for each sample that is accepted the results whose truth is not torch's."""
    samples = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
    for sample in islice(samples, 0, 3 * SAMPLES_OF_EACH, 3):
        reference, tensors = as_a_reference(info, sample)
        if any(x.layout != torch.strided for x in tensors) or not (
            replay := replayed(reference, tensors)
        ):
            continue
        opened, truths = replay
        yield [
            name
            for name, due in in_float64(reference, tensors, opened).items()
            if not is_close(truths[name], due)
        ]


def is_close(truth, due):
    """A result that stays narrower than float64 has its own rounding, which the truth lacks."""
    tolerance = 4 * torch.finfo(due.dtype).eps if due.is_floating_point() else 0
    tolerance = max(tolerance, 1e-7)  # Torch keeps some constants in float32, such as 1/6.
    return np.allclose(truth, due.double().numpy(), tolerance, tolerance, equal_nan=True)


@pytest.mark.parametrize("share", range(SHARES))
def test_the_truth_of_each_accepted_operator_is_that_operator_in_float64(share):
    from torch.testing._internal.common_methods_invocations import op_db

    accepted, wrong = 0, {}
    for info in op_db[share::SHARES]:
        is_left_out = info.name.startswith((*WITHOUT_A_VALUE, *OF_STORAGE, *CASTS))
        if is_left_out or not {torch.float32, torch.float64} <= info.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        each = list(differences(info))
        accepted += bool(each)
        if any(each):
            wrong[f"{info.name}.{info.variant_test_name}"] = each
    assert wrong == {}
    assert accepted > 400 / SHARES
