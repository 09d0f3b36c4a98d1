"""Measures a fitted classifier, on draws that come through `Predictive`."""
