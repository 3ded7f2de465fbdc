"""Each op as PyTorch source."""

from __future__ import annotations

from parity.backend import Call, Unsupported

from . import source

# F is torch.nn.functional. Where there is a second form, it works in place.
KERNELS = {
    "relu": ("F.relu(x)", "F.relu_(x)"),
    "relu6": ("F.relu6(x)", "F.relu6(x, inplace=True)"),
    "leaky_relu": ("F.leaky_relu(x, {negative_slope})", "F.leaky_relu_(x, {negative_slope})"),
    "prelu": ("F.prelu(x, x.new_full((1,), {weight}))",),
    "thresholded_relu": ("F.threshold(x, {threshold}, 0.0)", "F.threshold_(x, {threshold}, 0.0)"),
    "squared_relu": ("F.relu(x).square()",),
    "hardsigmoid": ("F.hardsigmoid(x)", "F.hardsigmoid(x, inplace=True)"),
    "hardtanh": ("F.hardtanh(x, {min_val}, {max_val})", "F.hardtanh_(x, {min_val}, {max_val})"),
    "softshrink": ("F.softshrink(x, {lambd})",),
    "hardshrink": ("F.hardshrink(x, {lambd})",),
    "elu": ("F.elu(x, {alpha})", "F.elu_(x, {alpha})"),
    "celu": ("F.celu(x, {alpha})", "F.celu_(x, {alpha})"),
    "selu": ("F.selu(x)", "F.selu_(x)"),
    "softplus": ("F.softplus(x, {beta})",),
    "softrelu": ("F.softplus(x)",),
    "logsigmoid": ("F.logsigmoid(x)",),
    "exp": ("x.exp()", "x.exp_()"),
    "sigmoid": ("x.sigmoid()", "x.sigmoid_()"),
    "tanh": ("x.tanh()", "x.tanh_()"),
    "softsign": ("F.softsign(x)",),
    "tanhshrink": ("F.tanhshrink(x)",),
    "silu": ("F.silu(x)", "F.silu(x, inplace=True)"),
    "hardswish": ("F.hardswish(x)", "F.hardswish(x, inplace=True)"),
    "mish": ("F.mish(x)", "F.mish(x, inplace=True)"),
    "gelu": ("F.gelu(x)",),
    "gelu_tanh": ('F.gelu(x, approximate="tanh")',),
    "quick_gelu": ("x * ({alpha} * x).sigmoid()",),
    "softmax": ("torch.softmax(scaled(x, {temperature}), {axis})",),
    "log_softmax": ("torch.log_softmax(scaled(x, {temperature}), {axis})",),
    "masked_softmax": ("masked(scaled(x, {temperature}), lengths, {axis})",),
    "glu": ("F.glu(x, {axis})",),
    "swiglu": ("gated(F.silu, *x.chunk(2, {axis}))",),
    "geglu": ("gated(F.gelu, *x.chunk(2, {axis}))",),
    "bce_with_logits": ('F.binary_cross_entropy_with_logits(x, target, reduction="none")',),
    "rms_norm": ("F.rms_norm(x, weight.shape, weight + {offset} if {offset} else weight, {eps})",),
    "lstm": ("cell(torch.nn.LSTM, {batch_first}, {inputs})",),
    "gru": ("cell(torch.nn.GRU, {batch_first}, {inputs})",),
}
WRITTEN_OUT = {
    "squared_relu": "relu(x).square()",
    "quick_gelu": "x * sigmoid(alpha * x)",
    "masked_softmax": "masked_fill(-inf), softmax, masked_fill(0)",
    "swiglu": "a * silu(b)",
    "geglu": "a * gelu(b)",
}
_HELPERS = {
    "scaled": """\
def scaled(x, temperature):
    return x if temperature == 1 else x / temperature
""",
    "masked": """\
def masked(x, lengths, axis):
    padding = torch.arange(x.shape[axis], device=x.device) >= lengths.unsqueeze(-1)
    padding = padding.movedim(-1, axis)
    return torch.softmax(x.masked_fill(padding, -torch.inf), axis).masked_fill(padding, 0)
""",
    "gated": """\
def gated(gate, a, b):
    return a * gate(b)
""",
    "cell": """\
@torch.no_grad()
def cell(kind, batch_first, x, w_ih, w_hh, b_ih, b_hh, *state):
    sizes = w_ih.shape[1], w_hh.shape[1]
    layer = kind(*sizes, batch_first=batch_first, device=x.device, dtype=x.dtype).eval()
    for parameter, given in zip(layer.parameters(), (w_ih, w_hh, b_ih, b_hh)):
        parameter.copy_(given)
    # Without an initial state, torch makes zeros on x's device and in its type.
    state = [part[None] for part in state if part is not None]
    y, final = layer(x, *([tuple(state)] if len(state) > 1 else state))
    return y, *(part[0] for part in (final if isinstance(final, tuple) else [final]))
""",
}
_SOURCE = """\
import torch
import torch.nn.functional as F


{helpers}def forward({inputs}):
    return {expression}


def run({arguments}):
    {body}"""
_COPY = "x = leaf.clone()  # Autograd lets nothing overwrite a leaf.\n    "
_GRADIENT = """\
leaf = x.requires_grad_()
    {copy}return torch.autograd.grad(forward({inputs}), leaf, dy)[0]"""


def source_of(call: Call, inplace: bool) -> str:
    if call.activation not in KERNELS:
        raise Unsupported("torch has no such function")
    if call.activation == "hardsigmoid" and list(call.params.values()) != [1 / 6, 0.5]:
        raise Unsupported("torch's hardsigmoid has no parameters")
    forms, fields = KERNELS[call.activation], source.fields(call)
    if inplace and len(forms) == 1:
        raise Unsupported("torch has no in-place form of it")
    expression, body = forms[inplace].format(**fields), f"return forward({fields['inputs']})"
    if call.direction == "gradient":
        body = _GRADIENT.format(copy=_COPY if inplace else "", **fields)
    helpers = source.helpers_of(expression, _HELPERS)
    return _SOURCE.format(helpers=helpers, expression=expression, body=body, **fields)
