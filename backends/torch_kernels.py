"""Each activation as a PyTorch expression. It is text, so that a reproducer runs the same."""

from __future__ import annotations

from parity.backend import Call, Unsupported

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
}
WRITTEN_OUT = {"squared_relu": "relu(x).square()", "quick_gelu": "x * sigmoid(alpha * x)"}


def expression(call: Call, inplace: bool) -> str:
    if call.activation not in KERNELS:
        raise Unsupported("torch has no such function")
    if call.activation == "hardsigmoid" and list(call.params.values()) != [1 / 6, 0.5]:
        raise Unsupported("torch's hardsigmoid has no parameters")
    forms = KERNELS[call.activation]
    if inplace and len(forms) == 1:
        raise Unsupported("torch has no in-place form of it")
    text = forms[inplace].format(**{name: repr(float(v)) for name, v in call.params.items()})
    if inplace and call.direction == "gradient":  # autograd lets nothing overwrite a leaf
        return text.replace("(x", "(x.clone()", 1) if text[0] == "F" else f"x.clone(){text[1:]}"
    return text
