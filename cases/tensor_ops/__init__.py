"""The activations of several numbers: their formulas, golden problems and common mistakes."""

from . import cells, gated_units, losses, softmax

ACTIVATIONS = (
    *softmax.ACTIVATIONS,
    *gated_units.ACTIVATIONS,
    *losses.ACTIVATIONS,
    *cells.ACTIVATIONS,
)
