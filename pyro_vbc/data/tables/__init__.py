"""Encodes the cells of a table as rows of numbers."""
