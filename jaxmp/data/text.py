"""Reads text files and folders as UTF-8 bytes, which are the tokens."""

import codecs
import dataclasses
import hashlib
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

BYTE_VOCABULARY = 256

_BYTE_ORDER_MARKS = (  # UTF-32's begin as UTF-16's do, so they come first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Installed packages, tests and generated tables.
_NOT_LIBRARY = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}


class NotTextError(ValueError):
    """The file is binary, as opposed to text in an encoding that we do not read."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray
    description: str
    left_out: tuple[Path, ...] = ()
    """Binary files that were found in folders."""

    def fingerprint(self) -> str:
        return hashlib.sha256(self.tokens.data).hexdigest()


def read_text(path: Path) -> str:
    """Decodes UTF-8, or whatever a byte-order mark names. Lines end in a line feed."""
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(f"{path} is a link to nothing. Mend it or remove it.")
    raw = path.read_bytes()
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw:
        raise NotTextError(
            f"{path} is not text: it holds zero bytes. Unpack it, or save it as UTF-8."
        )
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: the byte 0x{error.object[error.start]:02x} is not valid "
            f"{encoding.removesuffix('-sig').upper()}. Save the file as UTF-8, or leave it out."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def load_corpus(paths: Sequence[Path], *, exclude: Path | None = None) -> Corpus:
    """Joins text files, and those below folders by name, except hidden ones and `exclude`."""
    texts, left_out = [], []
    excluded = exclude and exclude.resolve()
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(
                f"The data path {path} does not exist. Give a text file or folder."
            )
        if not path.is_dir():
            texts.append(read_text(path))
            continue
        for file in _files_below(path, lambda folder: folder.resolve() != excluded):
            try:
                texts.append(read_text(file))
            except NotTextError:
                left_out.append(file)
    return _join(texts, ", ".join(map(str, paths)), left_out)


def standard_library() -> Corpus:
    """The source of the running Python's standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    files = _files_below(root, lambda folder: folder.name not in _NOT_LIBRARY)
    texts = [read_text(file) for file in files if file.suffix == ".py"]
    return _join(texts, "Python's standard library", [])


def _files_below(root: Path, enter: Callable[[Path], bool]) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, folders, files in os.walk(root, onerror=fail, followlinks=True):
        seen.add(Path(folder).resolve())  # A link may lead back to a parent.
        below = (Path(folder, name) for name in sorted(folders) if not name.startswith("."))
        folders[:] = [path.name for path in below if enter(path) and path.resolve() not in seen]
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _join(texts: list[str], source: str, left_out: list[Path]) -> Corpus:
    data = "".join(text if text.endswith("\n") else text + "\n" for text in texts if text).encode()
    if not data:
        raise ValueError(
            f"There is no text in {source}. Give --data files or folders that hold some."
        )
    files = f"{len(texts):,} file{'s' * (len(texts) != 1)}"
    return Corpus(
        np.frombuffer(data, np.uint8), f"{source} ({files}, {len(data):,} bytes)", tuple(left_out)
    )
