"""Runs `jaxmp` as on an NFS client, which sees a name that another host has created only later.

python lagging_host.py FOLDER ARGUMENTS...
"""

import errno
import os
import sys
import time

from jaxmp.cli import main

LAG = 0.8
"""These seconds are longer than `shared_folder` waits between two looks."""


def lag_below(folder):
    stat, first_found = os.stat, {}

    def lagging_stat(path, **options):
        found = stat(path, **options)
        name = str(path)
        # This host takes part in making Orbax's own folders, so it knows of them at once.
        is_shared = (
            os.path.dirname(name) in (folder, f"{folder}/checkpoints") and "-tmp" not in name
        )
        if is_shared and time.monotonic() < first_found.setdefault(name, time.monotonic()) + LAG:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        return found

    os.stat = lagging_stat


if __name__ == "__main__":
    lag_below(sys.argv[1])
    sys.exit(main(sys.argv[2:]))
