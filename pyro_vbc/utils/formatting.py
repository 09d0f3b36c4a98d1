"""Shares as text that does not flatter."""

import math


def percent(share: float) -> str:
    """One decimal, or as many more as keep it from passing for all or for none."""
    if math.isnan(share):
        return "–"
    decimals = 1
    while 0 < share < 1 and round(100 * share, decimals) in (0, 100):
        decimals += 1
    return f"{100 * share:.{decimals}f}%"


def fraction(value: float) -> str:
    """Four decimals, which are not rounded up to 1."""
    return f"{min(value, 0.9999) if value < 1 else value:.4f}"
