"""Reads and tokenizes records to classify, which stay in memory at 4 bytes a token."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator

import numpy as np
from rich.console import Console

from jaxmp.data.field_lookup import FieldSet
from jaxmp.data.framing import Frame, Parts
from jaxmp.data.labelled_fields import FieldNames, Labelled, LabelledFields
from jaxmp.data.labels import LabelSet
from jaxmp.data.prepare import progress_bar
from jaxmp.data.record_files import each_record
from jaxmp.data.records import Record
from jaxmp.data.remarks import EMPTY, Remarks, as_causes
from jaxmp.data.sources import Sources
from jaxmp.data.tokenizer import Tokenizer
from jaxmp.data.tokenizer.unusual_tokens import UnusualTokens, remarks_on

_BATCH = 256


@dataclasses.dataclass
class LabelledRecords:
    """Holds records in the order of their files.

    Attributes:
        tokens: has all records' parts end to end. `framing.py` describes the parts.
        lengths: has the length of each part, with the shape (records, 5).
        classes: has each record's index in `labels`. It is 0 if the labels were not read.
        fields: names the fields that hold the texts.
        first: says where the first record is, for messages.
    """

    name: str
    tokens: np.ndarray
    lengths: np.ndarray
    labels: tuple[str, ...]
    classes: np.ndarray
    fields: FieldSet = ()
    first: str = ""
    remarks: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.kind, self.records = "labels", len(self.lengths)
        self._starts = np.append(0, self.lengths.sum(1, np.int64).cumsum())

    def __len__(self) -> int:
        return len(self.tokens)

    def __str__(self) -> str:
        return f"{self.name} ({self.records:,} record(s), {len(self):,} tokens)"

    def parts(self, number: int) -> Parts:
        tokens = self.tokens[self._starts[number] : self._starts[number + 1]]
        return np.split(tokens, self.lengths[number, :-1].cumsum())

    def fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for x in (self.tokens, self.lengths, self.classes):
            digest.update(np.ascontiguousarray(x, "<i4").data)
        return digest.hexdigest()


def read_labelled(
    sources: Sources,
    tokenizer: Tokenizer,
    frame: Frame,
    named: FieldNames,
    labels: LabelSet | None,
    console: Console,
) -> LabelledRecords:
    """Reads all records. Without `labels` it reads only their texts, as a prediction needs."""
    remarks, unusual, tokens, lengths = Remarks(), UnusualTokens(tokenizer), [], []
    fields = LabelledFields(named, remarks, with_labels=labels is not None)
    first = None
    with progress_bar(sources, console) as progress:
        records = each_record(sources, fields, remarks, progress, lines=labels is None)
        for batch in itertools.batched(_checked(records, fields, labels, remarks), _BATCH):
            first = first or batch[0]
            framed = frame([found.texts for found, _ in batch])
            for parts in framed:
                unusual.add(np.concatenate(parts[1::2]))
                unusual.end_document()
            tokens.append(np.concatenate([x for parts in framed for x in parts], dtype=np.int32))
            lengths.append(np.array([[*map(len, parts)] for parts in framed], np.int32))
    if first is None:
        causes = as_causes([*sources.remarks(), *remarks.sentences()])
        raise ValueError(
            f"There is no record in {sources.name}.{causes} Give files that hold some."
        )
    sizes = np.concatenate(lengths)
    names, classes = labels.numbered(remarks) if labels else ((), np.zeros(len(sizes), np.int32))
    said = [*sources.remarks(), *remarks.sentences(), *remarks_on([unusual.counts])]
    return LabelledRecords(
        sources.name,
        np.concatenate(tokens),
        sizes,
        names,
        classes,
        fields=first[0].names,
        first=first[1],
        remarks=said + tokenizer.remarks,
    )


def _checked(
    records: Iterator[Record], fields: LabelledFields, labels: LabelSet | None, remarks: Remarks
) -> Iterator[tuple[Labelled, str]]:
    """Yields each record with its place, and adds its label to `labels`."""
    first = None
    for record in records:
        if (found := fields.read(record)) is None:
            remarks.add(EMPTY)
            continue
        count, where = first = first or (len(found.texts), record.where)
        if len(found.texts) != count:
            raise ValueError(
                f"{where} has {count} text(s), but {record.where} has {len(found.texts)}. Give all "
                "records the same fields, or choose them with --text-field."
            )
        if not all(text.strip() for text in found.texts):
            remarks.add("Kept {count} record(s) with an empty text, such as {first}", record.where)
        if labels is not None and found.label is not None:
            labels.add(found.label, record.where)
        yield found, record.where
