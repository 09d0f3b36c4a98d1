"""Turns inputs into what the trainable network reads. None of it needs labels."""
