"""A run: a fitted network with its schema and calibration. The estimator and the CLI both go through here."""
