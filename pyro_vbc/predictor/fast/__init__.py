"""Faster forms of a trained encoder, which give the same features."""
