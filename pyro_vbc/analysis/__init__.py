"""Calibration, OOD scores, prediction sets and plots. This package sees predictions and targets only."""
