"""Formats shares so that rounding never makes a result look perfect."""

import math


def percent(share: float) -> str:
    """A percentage with one decimal, or with more if it would otherwise be rounded to 0% or 100%."""
    if math.isnan(share):
        return "–"
    decimals = 1
    while 0 < share < 1 and round(100 * share, decimals) in (0, 100):
        decimals += 1
    return f"{100 * share:.{decimals}f}%"


def fraction(value: float) -> str:
    """Four decimals. A value below 1 is never rounded up to 1."""
    if value < 1:
        value = min(value, 0.9999)
    return f"{value:.4f}"
