"""Runs the `jaxmp` command for `python -m jaxmp`."""

import sys

from jaxmp.cli import main

sys.exit(main())
