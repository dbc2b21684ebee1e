"""Waits until a process sees what another has written to a shared file system.

By default an NFS client remembers a folder's attributes, and that a name was not found in it, for
up to 60 seconds. A folder that looks different on two hosts may therefore still be shared.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxmp.parallel import multihost

_MAX_WAIT, _POLL_INTERVAL = 90, 0.5  # Both are in seconds.
_FIX = "Put it on a file system that all hosts share."


def wait_for(path: Path) -> None:
    """Returns once this process sees `path`, which another has created. Any thread may call it."""
    if any(path.exists() for _ in _polls(path.parent)):
        return
    raise OSError(f"another process wrote {path}, and it is not here after {_MAX_WAIT} s. {_FIX}")


def common_view[T](folder: Path, look: Callable[[Path], T]) -> T:
    """Returns what `look` finds in `folder`, once it finds the same in every process.

    All processes call it together, from the thread that launches their steps.
    """
    for attempt in _polls(folder):
        if not (others := multihost.processes_that_differ(seen := look(folder))):
            return seen
        if attempt == round(5 / _POLL_INTERVAL) and multihost.is_primary():
            print(f"Waiting up to {_MAX_WAIT} s for all hosts to see {folder}.", file=sys.stderr)
    raise ValueError(
        f"After {_MAX_WAIT} s, process {others[0]} still sees other files in {folder} than "
        f"this one. {_FIX}"
    )


def _polls(folder: Path) -> Iterator[int]:
    for attempt in range(round(_MAX_WAIT / _POLL_INTERVAL)):
        # Opening a folder makes an NFS client ask the server whether it has changed.
        for path in (folder.parent, folder):
            with contextlib.suppress(OSError):
                os.scandir(path).close()
        yield attempt
        time.sleep(_POLL_INTERVAL)
