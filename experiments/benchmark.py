"""Measures time and memory.

python experiments/benchmark.py [speed|features|backbones|scaling|limits|gpu] --help
"""

import sys

from runner import run_named

if __name__ == "__main__":
    sys.exit(run_named("benchmarks", default="speed"))
