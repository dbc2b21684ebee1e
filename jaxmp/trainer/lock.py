"""Keeps a second run out of a run's folder, with `flock` on a file that names the holder.

The system drops the lock when its process ends, so a killed run leaves none to clear. `filelock`
is not used, because it expects the file to stay, and a run deletes it when it ends.
"""

import contextlib
import fcntl
import os
import socket
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxmp.utils import atomic_io

LOCK = "run.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the lock on `folder`. Raises if another run has it, and warns without `flock`."""
    path = folder / LOCK
    with atomic_io.writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        file = _acquire(path)
    with file:
        try:
            with atomic_io.writing(path):
                file.truncate(0)
                file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield
        finally:
            path.unlink(missing_ok=True)


def _acquire(path: Path) -> BinaryIO:
    while True:
        file = path.open("ab", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            holder = path.read_text(errors="replace") or "it is just starting"
            raise ValueError(
                f"Another run is writing {path.parent} ({holder}). Stop it, or use another --out."
            ) from None
        except OSError as error:
            warnings.warn(
                f"{path.parent} cannot be locked ({error.strerror}), so nothing keeps a second run "
                "out of it. Mount its file system with flock support.",
                stacklevel=2,
            )
            return file
        # The last holder may have removed this file after we opened it.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()
