"""Reads text files, plain or gzipped, a block at a time."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

type Progress = Callable[[int], object]
"""Is told how many more bytes of a file have been read."""

_BLOCK = 2**18
_GZIP = b"\x1f\x8b"
_BYTE_ORDER_MARKS = (  # UTF-32's begin as UTF-16's do, so they come first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class NotTextError(ValueError):
    """The file is binary from its start, as opposed to text in an encoding that we do not read."""


def read_text(path: Path) -> str:
    return "".join(text_blocks(path))


def text_blocks(path: Path, progress: Progress = int) -> Iterator[str]:
    """Decodes UTF-8, or whatever a byte-order mark names. Lines end in a line feed."""
    blocks = _byte_blocks(path, progress)
    raw = next(blocks, b"")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8-sig")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    line, is_first = 1, True
    while True:
        if encoding == "utf-8-sig" and b"\0" in raw:
            line += raw.count(b"\n", 0, raw.index(b"\0"))
            raise (NotTextError if is_first else ValueError)(
                f"{path} is not text: it holds a zero byte, in line {line}. Unpack it, or save it "
                "as UTF-8."
            )
        try:
            text = decoder.decode(raw, final=not raw)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise ValueError(
                f"{path}, line {line}: the byte 0x{error.object[error.start]:02x} is not valid "
                f"{encoding.removesuffix('-sig').upper()}. Save the file as UTF-8, or leave it out."
            ) from None
        if text:
            yield text
        if not raw:
            return
        raw, line, is_first = next(blocks, b""), line + text.count("\n"), False


def lines_of(blocks: Iterator[str]) -> Iterator[str]:
    """Without their ends."""
    begun: list[str] = []
    for block in blocks:
        *whole, rest = block.split("\n")
        if whole:
            yield "".join([*begun, whole[0]])
            yield from whole[1:]
            begun = []
        begun.append(rest)
    yield "".join(begun)


def _byte_blocks(path: Path, progress: Progress) -> Iterator[bytes]:
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(f"{path} is a link to nothing. Mend it or remove it.")
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        done = 0
        try:
            while block := source.read(_BLOCK):
                if file.seekable():
                    progress(file.tell() - done)
                    done = file.tell()
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(
                f"{path} is not text that we can unpack: its gzip data is cut short or damaged "
                f"({error}). Fetch it again."
            ) from None
