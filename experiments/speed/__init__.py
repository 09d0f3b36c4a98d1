"""The contenders and the stopwatch of benchmark.py."""
