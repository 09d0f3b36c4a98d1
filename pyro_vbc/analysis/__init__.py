"""Metrics, conformal quantiles and plots. This package sees only NumPy arrays."""
