"""Time and memory. experiments/benchmark.py runs these."""
