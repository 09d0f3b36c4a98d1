"""Conformal prediction, risk control and metrics, in plain NumPy."""
