"""Encodes image files and arrays as pixels of one size."""
