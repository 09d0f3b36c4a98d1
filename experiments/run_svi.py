"""`pyro-vbc train`, flag for flag. Try: python experiments/run_svi.py --guide lvvc"""

import sys

from pyro_vbc.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
