"""Counts what the readers leave out or doubt, so that a run can say each kind once."""

import collections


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
