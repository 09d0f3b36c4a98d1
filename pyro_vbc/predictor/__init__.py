"""The fitted model: from encoded rows to probabilities, sets, flags and decisions."""
