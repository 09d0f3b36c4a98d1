"""From a table's cells to rows of numbers."""
