"""Ops on whole tensors: their formulas, golden samples and usual mistakes."""

from . import cells, gated_units, losses, softmax

ACTIVATIONS = (
    *softmax.ACTIVATIONS,
    *gated_units.ACTIVATIONS,
    *losses.ACTIVATIONS,
    *cells.ACTIVATIONS,
)
