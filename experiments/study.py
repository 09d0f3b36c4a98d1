"""Runs a study behind docs/results.md, which lists them: python experiments/study.py NAME --help"""

import sys

from runner import run_named

if __name__ == "__main__":
    # A name that is no module, such as `shift`, is one of the comparisons in studies/images.py.
    sys.exit(run_named("studies", default="images"))
