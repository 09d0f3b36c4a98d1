import sys

from pyro_vbc.cli import main

sys.exit(main())
