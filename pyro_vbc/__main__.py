"""`python -m pyro_vbc` is the `pyro-vbc` command."""

import sys

from pyro_vbc.cli import main

sys.exit(main())
