"""Counts what the readers leave out or doubt, so that a run can say each kind once."""

import collections
from collections.abc import Iterable

EMPTY = "Left out {count} empty record(s)"
EMPTY_ROWS = "Left out {count} empty row(s), which get no prediction, such as {first}"
BESIDE_RECORDS = "Left out {count} file(s) beside the records, such as {first}"
OTHER_SPLIT = (
    "Read {count} file(s) of a test or validation split as data like any other, such as {first}. "
    "To keep those apart, give the training split's files by name"
)


def as_causes(remarks: Iterable[str]) -> str:
    """Returns the remarks as sentences to follow an error's first, which they may explain."""
    return "".join(f" {remark}." for remark in remarks)


class Remarks:
    """Collects sentences, in which {count} and {first} stand for how many, and the first place.

    >>> remarks = Remarks()
    >>> for name in ("a.png", "b.png"):
    ...     remarks.add("Left out {count} binary file(s), such as {first}", name)
    >>> remarks.sentences()
    ['Left out 2 binary file(s), such as a.png']
    """

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._firsts: dict[str, object] = {}

    def add(self, sentence: str, place: object = None, count: int = 1) -> None:
        self._counts[sentence] += count
        self._firsts.setdefault(sentence, place)

    def sentences(self) -> list[str]:
        return [
            sentence.format(count=f"{count:,}", first=self._firsts[sentence])
            for sentence, count in self._counts.items()
        ]
