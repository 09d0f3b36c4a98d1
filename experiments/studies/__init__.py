"""The studies behind docs/results.md, one a file. experiments/study.py runs them."""
