"""pyro-vbc check"""

from pyro_vbc.cli.arguments import Check
from pyro_vbc.plugins.checks import check_part


def run(args: Check) -> None:
    for name in check_part(args.part):
        print(f"{name} keeps the contract")
