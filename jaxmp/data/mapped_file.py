"""Reads ranges of large files through memory maps, without growing the resident memory."""

import mmap
import resource
from pathlib import Path
from typing import Any

import numpy as np

_LARGEST_FAULT = 2**21  # One page fault may map this many bytes around the one that is read.
_OTHER_FILES = 512  # Checkpoints, sockets and the like need file descriptors too.


class MappedFile:
    """Keeps a file open and mapped, and releases its pages after each read."""

    def __init__(self, path: Path) -> None:
        self._path, self.size = path, path.stat().st_size
        if self.size:
            with path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._map.madvise(mmap.MADV_RANDOM)

    def read(self, dtype: Any, offset: int, count: int) -> np.ndarray:
        end = offset + count * np.dtype(dtype).itemsize
        if end == offset:
            return np.zeros(0, dtype)
        if self._map.size() < self.size:  # Reading on would end the process with SIGBUS.
            raise OSError(f"{self._path} was cut short while it was in use. Restore it.")
        start = offset // mmap.PAGESIZE * mmap.PAGESIZE
        if end - start > mmap.PAGESIZE:  # This saves a separate disk read for each page.
            self._map.madvise(mmap.MADV_WILLNEED, start, end - start)
        values = np.frombuffer(self._map[offset:end], dtype)
        start = max(start - _LARGEST_FAULT, 0)
        self._map.madvise(mmap.MADV_DONTNEED, start, end + _LARGEST_FAULT - start)
        return values


def make_room_for(files: int) -> None:
    """Raises the process's limit on open files if need be. It often starts at 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = files + min(files, _OTHER_FILES)
    if needed > hard:
        raise OSError(
            f"The prepared data has {files:,} files to keep open, and the system allows {hard:,} "
            f"in all. Raise `ulimit -n` to {needed}, or prepare the data as fewer datasets."
        )
    if needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
