"""Our methods beside the baselines, on one encoder, budget and split. docs/results.md has examples."""

import sys

import tyro
from baselines.comparison import Comparison, compare, markdown, paired_markdown

from pyro_vbc.cli import guarded
from pyro_vbc.utils.files import to_json


def main(asked: Comparison) -> None:
    found = compare(asked)
    for figures in found.values():
        del figures["plots"]
    if asked.json:
        print(to_json(found).strip())
        return
    print(markdown(found))
    if len(found) > 1:
        print(f"\n{paired_markdown(found)}")


if __name__ == "__main__":
    sys.exit(guarded(lambda: main(tyro.cli(Comparison))))
