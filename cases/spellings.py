"""How people write each activation. A cause is named when one of these gives a kernel's outputs."""

from parity.causes.spelling import Spellings

_U = "0.7978845608028654 * (x + 0.044715 * x**3)"
_DU = "0.7978845608028654 * (1 + 0.134145 * x**2)"
_CDF = "0.5 * (1 + erf(0.7071067811865476 * x))"
_PDF = "0.3989422804014327 * exp(-x * x / 2)"
_SCALE, _ALPHA = "1.0507009873554805", "1.6732632423543772"
_SIXTH = "0.16666666666666666"
_FROM_X = "work from x, with "


def _forward(activations: str, cure: str, *formulas: str) -> Spellings:
    return Spellings(activations, "forward", cure, formulas)


def _gradient(activations: str, cure: str, *formulas: str) -> Spellings:
    return Spellings(activations, "gradient", cure, formulas)


def _gates(u: str, times: str = "") -> tuple[str, ...]:
    """The ways to write sigmoid(u), each after `times`."""
    minus = f"-{u}"
    return (
        f"{times or '1'} / (1 + exp({minus}))",
        f"{times and times + ' * '}exp({u}) / (1 + exp({u}))",
        f"{times and times + ' * '}(1 + tanh({u} / 2)) / 2",
        f"{times and times + ' * '}(1 - 1 / (1 + exp({u})))",
    )


SPELLINGS = (
    _forward("elu", "use expm1(x)", "x if x > 0 else alpha * (exp(x) - 1)",
             "x if x > 0 else alpha * exp(x) - alpha",
             "(x > 0) * x + (x < 0) * alpha * (exp(x) - 1)"),
    _gradient("elu", _FROM_X + "alpha * exp(x)", "1 if x > 0 else y + alpha",
              "1 if x > 0 else alpha * exp(x)"),
    _forward("celu", "use expm1(x / alpha)", "x if x > 0 else alpha * (exp(x / alpha) - 1)"),
    _gradient("celu", _FROM_X + "exp(x / alpha)", "1 if x > 0 else y / alpha + 1"),
    _forward("selu", "use expm1(x)", f"{_SCALE} * (x if x > 0 else {_ALPHA} * (exp(x) - 1))",
             f"{_SCALE} * (x if x > 0 else {_ALPHA} * exp(x) - {_ALPHA})"),
    _gradient("selu", _FROM_X + "scale * alpha * exp(x)",
              f"{_SCALE} if x > 0 else y + 1.7580993408473768",
              f"{_SCALE} * (1 if x > 0 else {_ALPHA} * exp(x))"),
    _forward("softplus", "use max(x, 0) + log1p(exp(-abs(x))), on beta * x if beta is not 1",
             "(max(beta * x, 0) + log(1 + exp(-abs(beta * x)))) / beta",
             "log(1 + exp(beta * x)) / beta", "log1p(exp(beta * x)) / beta",
             "(max(beta * x, 0) + log1p(exp(-abs(beta * x)))) / beta",
             "x + log1p(exp(-beta * x)) / beta"),
    _gradient("softplus", "use sigmoid(beta * x), or -expm1(-beta * y) of an accurate y",
              "1 - exp(-beta * y)", "-expm1(-beta * y)", *_gates("beta * x")),
    _forward("softrelu", "use max(x, 0) + log1p(exp(-abs(x)))",
             "log(1 + exp(x))", "log1p(exp(x))", "max(x, 0) + log1p(exp(-abs(x)))",
             "max(x, 0) + log(1 + exp(-abs(x)))", "x + log1p(exp(-x))"),
    _gradient("softrelu", "use sigmoid(x), or -expm1(-y) of an accurate y",
              "1 - exp(-y)", "-expm1(-y)", *_gates("x")),
    _forward("logsigmoid", "use min(x, 0) - log1p(exp(-abs(x)))",
             "log(1 / (1 + exp(-x)))", "log(sigmoid(x))", "-log(1 + exp(-x))", "-log1p(exp(-x))",
             "x - log1p(exp(x))"),
    _gradient("logsigmoid", "use sigmoid(-x)", "1 - sigmoid(x)", "1 - exp(y)", "-expm1(y)",
              "1 / (1 + exp(x))", "exp(-x) / (1 + exp(-x))"),
    _forward("squareplus", "use hypot, and below 0 the conjugate b / (2 * (root - x))",
             "(x + sqrt(x * x + b)) / 2"),
    _gradient("squareplus", "divide an accurate y by hypot(x, sqrt(b))",
              "(1 + x / sqrt(x * x + b)) / 2", "y * y / (y * y + b / 4)"),
    _forward("exp", "", "exp(x)", "expm1(x) + 1",
             "2**rint(x / log(2)) * exp(x - 0.6931471805599453 * rint(x / log(2)))"),
    _gradient("exp", "", "exp(x)", "y"),
    _forward("sigmoid", "with s = exp(-abs(x)), use 1 / (1 + s) above 0 and s / (1 + s) below",
             *_gates("x")),
    _gradient("sigmoid", _FROM_X + "s / (1 + s)**2 with s = exp(-abs(x))", "y * (1 - y)",
              "y - y * y", "exp(-x) / (1 + exp(-x))**2", "exp(x) / (1 + exp(x))**2",
              "(1 - tanh(x / 2)**2) / 4"),
    _forward("tanh", "with s = expm1(-2 * abs(x)), use -s / (s + 2) and the sign of x",
             "(exp(2 * x) - 1) / (exp(2 * x) + 1)", "1 - 2 / (exp(2 * x) + 1)",
             "2 / (1 + exp(-2 * x)) - 1", "(1 - exp(-2 * x)) / (1 + exp(-2 * x))",
             "(exp(x) - exp(-x)) / (exp(x) + exp(-x))"),
    _gradient("tanh", _FROM_X + "4 * s / (1 + s)**2 with s = exp(-2 * abs(x))", "1 - y * y",
              "(1 - y) * (1 + y)", "4 / (exp(x) + exp(-x))**2"),
    _gradient("softsign", _FROM_X + "(1 / (1 + abs(x)))**2", "(1 - abs(y))**2",
              "1 / (1 + abs(x))**2"),
    _forward("tanhshrink", "take the series x**3 / 3 - 2 * x**5 / 15 + ... near 0", "x - tanh(x)"),
    _gradient("tanhshrink", "use tanh(x)**2", "1 - (1 - tanh(x)**2)", "(x - y)**2"),
    _forward("silu", "below 0, use x * exp(x) / (1 + exp(x))", *_gates("x", "x")),
    _gradient("silu", "use sigmoid(-x) for 1 - sigmoid(x)",
              "sigmoid(x) * (1 + x * (1 - sigmoid(x)))", "y + sigmoid(x) * (1 - y)",
              "1 / (1 + exp(-x)) * (1 + x * (1 - 1 / (1 + exp(-x))))",
              "(1 + exp(-x) + x * exp(-x)) / (1 + exp(-x))**2"),
    _forward("quick_gelu", "below 0, use x * s / (1 + s) with s = exp(alpha * x)",
             *_gates("alpha * x", "x")),
    _gradient("quick_gelu", "use sigmoid(-u) for 1 - sigmoid(u)",
              "sigmoid(alpha * x) * (1 + alpha * x * (1 - sigmoid(alpha * x)))",
              "1 / (1 + exp(-alpha * x)) * (1 + alpha * x * (1 - 1 / (1 + exp(-alpha * x))))"),
    _forward("hardswish", "multiply x by clip(x + 3, 0, 6) / 6, with the division first",
             "x * clip(x + 3.0, 0, 6.0) / 6.0", f"x * clip(x + 3, 0, 6) * {_SIXTH}",
             f"x * clip({_SIXTH} * x + 0.5, 0, 1)"),
    _gradient("hardswish", "", "0 if x < -3 else 1 if x > 3 else 0.3333333333333333 * x + 0.5"),
    _forward("hardsigmoid", "", "clip(alpha * x + beta, 0, 1)"),
    _forward("mish", "use x * tanh(max(x, 0) + log1p(exp(-abs(x))))",
             "x * tanh(log(1 + exp(x)))", "x * tanh(softplus(x))",
             "x * ((1 + exp(x))**2 - 1) / ((1 + exp(x))**2 + 1)",
             "x * (1 - 2 / ((1 + exp(x))**2 + 1))",
             "x * (exp(x) * (exp(x) + 2)) / (exp(x) * (exp(x) + 2) + 2)"),
    _gradient("mish", "use log1p for the softplus, and 1 / cosh**2 for 1 - tanh**2",
              "tanh(softplus(x)) + x * sigmoid(x) * (1 - tanh(softplus(x))**2)",
              "tanh(log(1 + exp(x))) + x * sigmoid(x) * (1 - tanh(log(1 + exp(x)))**2)"),
    _forward("gelu", "use x * (erfc(-x / sqrt(2)) / 2)", f"x * ({_CDF})",
             "x * (1 + erf(0.7071067811865476 * x)) / 2", "x / 2 + x / 2 * erf(x / sqrt(2))"),
    _gradient("gelu", "use erfc(-x / sqrt(2)) for 1 + erf(x / sqrt(2))", f"{_CDF} + x * {_PDF}"),
    _forward("gelu_tanh", "use x * sigmoid(2 * u) for x * (1 + tanh(u)) / 2",
             f"0.5 * x * (1 + tanh({_U}))", f"x / 2 + x / 2 * tanh({_U})",
             f"x / (1 + exp(-2 * {_U}))", f"x * (1 - 1 / (1 + exp(2 * {_U})))",
             f"x * exp(2 * {_U}) / (1 + exp(2 * {_U}))"),
    _gradient("gelu_tanh", "use sigmoid(2 * u) and sigmoid(-2 * u) for 1 + tanh(u) and 1 - tanh(u)",
              f"0.5 * (1 + tanh({_U})) + 0.5 * x * (1 - tanh({_U})**2) * {_DU}",
              f"(1 + tanh({_U})) / 2 * (1 + x * (1 - tanh({_U})) * {_DU})"),
)  # fmt: skip
