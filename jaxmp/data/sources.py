"""Finds the files that data paths stand for."""

import dataclasses
import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from jaxmp.data.indexed_files import files_of, prefix_in_folder, prefix_of

_MOST_NAMED = 5
# The default corpus leaves out installed packages, tests and generated tables.
_NOT_LIBRARY = re.compile("(site|dist)-packages|tests?|idle_test|encodings|pydoc_data")
_NOTE = re.compile(
    r"(readme|licen[cs]e|citation|changelog)([-_]\w+)?(\.(md|txt|rst|cff|bib))?"
    r"|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
_RECORDS = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet)(\.\w+)?$", re.IGNORECASE)
_OTHER_SPLIT = re.compile(r"(?<![a-z])(test|validation|valid|val|dev|eval)(?![a-z])", re.IGNORECASE)


@dataclasses.dataclass
class Sources:
    """Lists the text files and the prefixes of indexed datasets that some paths stand for.

    `folders` gives the data folder in which a text was found, and lacks those given by name. Two
    kinds of path are left out: `passed_over` files lie beside indexed datasets and may be what
    those were made from, and `runs` are the folders of other runs below a data folder.
    """

    name: str
    texts: list[Path] = dataclasses.field(default_factory=list)
    folders: dict[Path, Path] = dataclasses.field(default_factory=dict)
    prefixes: list[Path] = dataclasses.field(default_factory=list)
    passed_over: list[Path] = dataclasses.field(default_factory=list)
    runs: list[Path] = dataclasses.field(default_factory=list)
    datasets: set[Path] = dataclasses.field(default_factory=set)
    """These are the data folders whose bytes are nearly all in files named as records are."""
    held_out: list[Path] = dataclasses.field(default_factory=list)
    """These were among the texts, but are validation data too."""
    blended: int = 1
    """This many corpora are opened together, and share the time for checking their ids."""

    def without(self, validation: "Sources") -> "Sources":
        """Returns a copy without the files of `validation`, unless those are all that it has."""
        if not (theirs := {path.resolve() for path in validation.texts}):
            return self
        held_out = [x for x in self.texts if x.resolve() in theirs]
        texts = [x for x in self.texts if x.resolve() not in theirs]
        rest = dataclasses.replace(self, texts=texts, held_out=held_out)
        return rest if texts or self.prefixes else self

    def remarks(self) -> list[str]:
        kinds = {"file(s) beside prepared data": self.passed_over, "run folder(s)": self.runs}
        kinds["file(s) of --val-data"] = self.held_out
        return [f"Left out {len(x):,} {kind}, such as {x[0]}" for kind, x in kinds.items() if x]

    def is_note(self, path: Path) -> bool:
        """Returns whether a file is of the kind that describes a dataset, in a data folder."""
        return path in self.folders and bool(_NOTE.fullmatch(path.name))

    def has_longer_notes(self, path: Path) -> bool:
        """Returns whether a file is smaller than its folder's notes, which are then the corpus."""
        folder = self.folders.get(path)
        notes = (x for x, root in self.folders.items() if root == folder and self.is_note(x))
        return _size(notes) > _size([path])

    def is_accessory(self, path: Path) -> bool:
        """Returns whether a file is a note, or such a thing as a script that came with records."""
        is_in_dataset = self.folders.get(path) in self.datasets
        return self.is_note(path) or (is_in_dataset and not _RECORDS.search(path.name))

    def is_other_split(self, path: Path) -> bool:
        """Returns whether a file's place in a data folder says that it is not for training."""
        folder = self.folders.get(path)
        return folder is not None and bool(_OTHER_SPLIT.search(str(path.relative_to(folder))))


def find_sources(paths: Sequence[Path], *, exclude: Path | None = None) -> Sources:
    """Lists each folder's files by name, except hidden ones and those in runs or in `exclude`.

    Without `paths`, it lists the source files of the running Python's standard library.
    """
    if not paths:
        root = Path(sysconfig.get_path("stdlib"))
        library = _files_below(root, lambda folder: not _NOT_LIBRARY.fullmatch(folder.name))
        code = [file for file in library if file.suffix == ".py"]
        return Sources("Python's standard library", code, dict.fromkeys(code, root))
    name = ", ".join(map(str, paths))
    if len(paths) > _MOST_NAMED:  # A shell pattern may have given thousands.
        name = f"{paths[0]} and {len(paths) - 1:,} other paths"
    sources, excluded = Sources(name), exclude and exclude.resolve()
    seen: set[Path] = set()

    def enter(folder: Path) -> bool:
        if folder.resolve() == excluded:
            return False
        if is_run := _is_run(folder):
            sources.runs.append(folder)
        return not is_run

    for path in paths:
        texts, prefixes = [], []
        if path.is_dir():
            files = list(_files_below(path, enter))
            prefixes = _prefixes_among(files)
            if prefixes:
                prepared = {file for prefix in prefixes for file in files_of(prefix)}
                sources.passed_over += [file for file in files if file not in prepared]
            else:
                texts = files
                sources.folders |= dict.fromkeys(files, path)
                if _are_mostly_records(files):
                    sources.datasets.add(path)
        elif prefix := prefix_of(path):
            prefixes = [prefix]
        elif path.exists():
            texts = [path]
        else:
            raise FileNotFoundError(
                f"The data path {path} does not exist. Give a file of text or records, a folder, "
                "or the prefix of a .bin and an .idx file."
            )
        if repeated := [file for file in texts if file.resolve() in seen]:
            raise ValueError(
                f"The data names {repeated[0]} twice, so validation would overlap training. Give "
                "it once."
            )
        sources.texts += texts
        # A pattern such as `data.*` names both files of a dataset.
        sources.prefixes += [p for p in prefixes if files_of(p).index.resolve() not in seen]
        seen |= {file.resolve() for file in texts + [files_of(p).index for p in prefixes]}
    return sources


def _are_mostly_records(files: list[Path]) -> bool:
    records = _size(file for file in files if _RECORDS.search(file.name))
    others = (x for x in files if not _RECORDS.search(x.name) and not _NOTE.fullmatch(x.name))
    return records > 0 and records >= 100 * _size(others)


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def _is_run(folder: Path) -> bool:
    # A run.json alone proves nothing, since other programs write one too.
    has_results = (folder / "metrics.jsonl").is_file() or (folder / "checkpoints").is_dir()
    return has_results and (folder / "run.json").is_file()


def _prefixes_among(files: list[Path]) -> list[Path]:
    """Returns the prefixes of the datasets among `files`, in the order of their .idx files."""
    indexes_first = sorted(files, key=lambda file: file.suffix.lower() != ".idx")
    return list(dict.fromkeys(filter(None, map(prefix_in_folder, indexes_first))))


def _files_below(root: Path, enter: Callable[[Path], bool]) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, folders, files in os.walk(root, onerror=fail, followlinks=True):
        seen.add(Path(folder).resolve())  # A link may lead back to a parent.
        below = (Path(folder, name) for name in sorted(folders) if not name.startswith("."))
        folders[:] = [path.name for path in below if enter(path) and path.resolve() not in seen]
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))
