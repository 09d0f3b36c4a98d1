"""The largest inputs that are accepted. docs/data.md states them."""

MAX_PIXELS = 150_000_000
MAX_COLUMNS = 20_000
MAX_SPARSE_COLUMNS = 500_000
MAX_CLASSES = 25_000
MAX_CELL_CHARACTERS = 10_000_000
MAX_UNPACKED_BYTES = 250_000_000
MAX_UNPACKED_RATIO = 100
"""A compressed file is refused if it unpacks to more than MAX_UNPACKED_BYTES, and to more than this ratio."""
