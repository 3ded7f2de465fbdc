"""The built-in catalogue: activations as data, one module for each family."""

from . import exponential, gated, linear, saturating, tensor_ops

ACTIVATIONS = (
    *linear.ACTIVATIONS,
    *exponential.ACTIVATIONS,
    *saturating.ACTIVATIONS,
    *gated.ACTIVATIONS,
    *tensor_ops.ACTIVATIONS,
)
