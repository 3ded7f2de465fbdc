"""Ops on whole tensors: their formulas, golden samples and usual mistakes."""

from . import cells, gated_units, losses, norms, softmax

ACTIVATIONS = (
    *softmax.ACTIVATIONS,
    *gated_units.ACTIVATIONS,
    *losses.ACTIVATIONS,
    *norms.ACTIVATIONS,
    *cells.ACTIVATIONS,
)
