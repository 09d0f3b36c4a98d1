"""Reads the user's data, and encodes it as tensors with a schema fitted on the training rows."""
