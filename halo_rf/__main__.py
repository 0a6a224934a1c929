"""`python -m halo_rf`, which is equivalent to `halo-rf`."""

import os
import sys

# `python -m` puts the working directory first on sys.path, where a user's random.py would shadow
# the standard module. Only a checkout that is not installed needs that entry.
if sys.path[0] == os.getcwd() and not __file__.startswith(f"{sys.path[0]}{os.sep}halo_rf{os.sep}"):  # noqa: PTH109
    del sys.path[0]

from halo_rf.cli.main import main

main()
