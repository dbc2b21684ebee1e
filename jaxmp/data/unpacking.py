"""Reads a file's bytes a block at a time, and unpacks gzip, zstd, xz and bzip2 on the way."""

import bz2
import functools
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxmp.utils.extras import require

type Progress = Callable[[int], object]
"""It is called with the number of bytes read from the file since its last call."""

MOST_RATIO, _GRACE = 200, 2**25

_BLOCK = 2**18
_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # pzstd writes the second.
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
}


def unpacks_too_far(unpacked: int, packed: int) -> bool:
    """Returns whether data has grown past both 32 MiB and `MOST_RATIO` times its packed size."""
    return unpacked > max(_GRACE, MOST_RATIO * packed)


def byte_blocks(path: Path, progress: Progress, *, only_gzip: bool = False) -> Iterator[bytes]:
    """Yields a file's unpacked bytes. Its first bytes, not its name, tell how it is packed."""
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(f"{path} is a link to nothing. Fix it or remove it.")
    with path.open("rb") as file:
        start, known = file.peek(10), ["gzip"] if only_gzip else _SIGNATURES
        packing = next((name for name in known if _SIGNATURES[name].match(start)), None)
        done = unpacked = 0
        try:
            for block in _unpack(file, packing):
                if file.seekable():
                    progress(file.tell() - done)
                    done, unpacked = file.tell(), unpacked + len(block)
                    if unpacks_too_far(unpacked, done):
                        raise ValueError(
                            f"{path} unpacks to more than {MOST_RATIO} times its size, the limit "
                            f"for {packing} data. If it really is your text, unpack it first."
                        )
                yield block
        except (_DamageError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(
                f"{path} is not text that we can unpack: its {packing} data is cut short or "
                f"damaged ({error}). Fetch it again."
            ) from None
        except OSError as error:  # Unlike an error from `open`, it lacks the file's name.
            raise OSError(
                f"Could not read {path}: {error.strerror or error}. Fix that, or leave it out."
            ) from error


class _DamageError(Exception):
    """A decompressor refused its input."""


def _unpack(file: io.BufferedReader, packing: str | None) -> Iterator[bytes]:
    match packing:
        case "zstd":
            module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
            zstd = require(module, needed_by="zstd data needs")
            # Large dumps are packed with `zstd --long=31`, which the default would refuse.
            options = {zstd.DecompressionParameter.window_log_max: 31}
            start = functools.partial(zstd.ZstdDecompressor, options=options)
            return _streams(file, start, zstd.ZstdError)
        case "xz":
            return _streams(file, lzma.LZMADecompressor, lzma.LZMAError)
        case "bzip2":
            return _streams(file, bz2.BZ2Decompressor, OSError)
    source = gzip.GzipFile(fileobj=file) if packing else file
    return iter(functools.partial(source.read, _BLOCK), b"")


def _streams(
    file: io.BufferedReader, start: Callable[[], Any], fault: type[Exception]
) -> Iterator[bytes]:
    """Unpacks one stream after another, each with a decompressor from `start`.

    `lzma.open` and `bz2.open` do not serve: where a later stream begins with damage or with xz's
    padding, they end the file there without a word.
    """
    read = functools.partial(file.read, io.DEFAULT_BUFFER_SIZE)
    block, packed = bytearray(), b""
    while packed := packed or read():
        if not (packed := packed.lstrip(b"\0")):
            continue
        stream = start()
        while not stream.eof:
            if stream.needs_input and not (packed := packed or read()):
                raise EOFError("it ends inside a stream")
            try:
                block += stream.decompress(packed, _BLOCK - len(block))
            except fault as error:
                raise _DamageError(error) from None
            packed = b""
            if len(block) == _BLOCK:
                yield bytes(block)
                block.clear()
        packed = stream.unused_data
    if block:
        yield bytes(block)
