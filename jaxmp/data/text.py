"""Reads text files, plain or packed, a block at a time."""

import codecs
import contextlib
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxmp.data import records
from jaxmp.data.unpacking import Progress, byte_blocks

_CONTROLS = bytes(x for x in range(32) if x not in b"\t\n\r")
_NOT_TEXT = ("Cc", "Cn", "Co")  # These are control, unassigned and private characters.
_LINE_MARKS = re.compile("\n\ufeff+")
_BYTE_ORDER_MARKS = (  # UTF-32's come first, because one of them begins as UTF-16's does.
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


class NotTextError(ValueError):
    """The file is binary from its start, as opposed to text in an encoding that we do not read."""


def read_text(path: Path, longest: int) -> str:
    """Returns a file's text. Raises as soon as that exceeds `longest` characters."""
    blocks, length = [], 0
    for block in text_blocks(path):
        blocks.append(block)
        if (length := length + len(block)) > longest:
            raise ValueError(
                f"{path} is longer than {longest:,} characters, the limit for such a file. Check "
                "that it is the right one."
            )
    return "".join(blocks)


def text_blocks(path: Path, progress: Progress = int, *, only_gzip: bool = False) -> Iterator[str]:
    """Yields text decoded as UTF-8, or as a byte-order mark says. Lines end in a line feed."""
    blocks = byte_blocks(path, progress, only_gzip=only_gzip)
    raw = next(blocks, b"")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8")
    if encoding == "utf-8" and (wide := _unmarked_encoding(raw[:4096])):
        raise ValueError(
            f"{path}, line 1: this looks like {wide} with no byte-order mark. Save the file as "
            "UTF-8, or with the mark."
        )
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, is_first = 1, True

    def line_after(valid: bytes) -> int:
        return line + newlines.decode(valid.decode(encoding, "ignore"), final=True).count("\n")

    while True:
        if encoding == "utf-8" and b"\0" in raw:
            raise (NotTextError if is_first else ValueError)(
                f"{path} is not text: it holds a zero byte, in line "
                f"{line_after(raw[: raw.index(0)])}. Unpack it, or save it as UTF-8."
            )
        try:
            text = newlines.decode(decoder.decode(raw, final=not raw), final=not raw)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{path}, line {line_after(error.object[: error.start])}: the byte "
                f"0x{error.object[error.start]:02x} is not valid {encoding.upper()}. Save the file "
                "as UTF-8, or leave it out."
            ) from None
        if text := (text.removeprefix("\ufeff") if is_first else text):
            yield text
        if not raw:
            return
        raw, line, is_first = next(blocks, b""), line + text.count("\n"), False


def without_line_marks(blocks: Iterable[str]) -> Iterator[str]:
    """Drops the byte-order marks that files joined by `cat` leave at the starts of lines."""
    starts_line = True
    for block in blocks:
        if "\ufeff" in block:
            block = _LINE_MARKS.sub("\n", block.lstrip("\ufeff") if starts_line else block)
        if block:
            starts_line = block.endswith("\n")
            yield block


def numbered_lines(
    path: Path, blocks: Iterable[str], advice: str = ""
) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. One that is longer than a record may be is an error."""
    begun: list[str] = []
    number, length = 1, 0
    for block in blocks:
        first, *others = block.split("\n")
        begun.append(first)
        if (length := length + len(first)) > records.MOST_CHARACTERS:
            raise records.too_long(f"{path}, line {number}", advice)
        if others:
            yield from enumerate(["".join(begun), *others[:-1]], number)
            number, begun, length = number + len(others), others[-1:], len(others[-1])
    if length:
        yield number, "".join(begun)


def _unmarked_encoding(start: bytes) -> str | None:
    """Detects UTF-16 or UTF-32 with no byte-order mark, which would pass for binary or UTF-8."""
    # In UTF-16 text of one alphabet, every other byte is tiny: it numbers the Unicode block.
    is_one_alphabet = len(start) > 3 and not all(start[n::2].strip(_CONTROLS) for n in range(2))
    if not is_one_alphabet and b"\0" not in start:
        return None
    for _, name in _BYTE_ORDER_MARKS:
        with contextlib.suppress(UnicodeDecodeError):
            text = codecs.getincrementaldecoder(name)().decode(start)
            has_blanks = not set(text).isdisjoint(" \n\r")
            # `isprintable` would refuse the joiners of Persian and of emoji.
            is_clean = all(x.isspace() or unicodedata.category(x) not in _NOT_TEXT for x in text)
            if is_clean and (has_blanks or is_one_alphabet):
                return name[:6].upper()
    return None
