"""Makes the samples from which a model learns to classify records.

BERT learns each record's class through its head. A decoder or an encoder-decoder learns to write
the label's words and an end token after the prompt, with its own LM head.

Records are mostly far shorter than the sequence length. So each batch is padded only to that
length's half, quarter and so on, if that holds its longest record. The step compiles once for each.
"""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxmp.data.framing import cut_to
from jaxmp.data.labelled import LabelledRecords
from jaxmp.data.objectives import (
    Objective,
    Sample,
    encoder_decoder_sample,
    padded,
    too_few_records,
)
from jaxmp.data.supervised import decoder_sample

_SHORTEST = 32


class Lengths(NamedTuple):
    """A sequence has up to `limit` positions, with its `virtual` tokens, and `unit` divides it."""

    limit: int
    virtual: int = 0
    unit: int = 1

    @property
    def room(self) -> int:
        return self.limit - self.virtual

    def holding(self, tokens: int, shortest: int = _SHORTEST) -> int:
        """Returns the room for text in the shortest sequence that has enough for `tokens`.

        >>> Lengths(256).holding(40), Lengths(256, virtual=30).holding(40)
        (64, 98)
        """
        length, needed = self.limit, max(tokens + self.virtual, shortest)
        while length % (2 * self.unit) == 0 and length // 2 >= needed:
            length //= 2
        return length - self.virtual


class Classes(Objective):
    """Has one sample for each record. `reserved` positions must stay free after its tokens.

    The samples are numbered class by class. Evenly spaced ones, as validation holds out, then have
    each class in proportion, however the files are ordered.
    """

    method = "the labels' words"

    def __init__(self, records: LabelledRecords, lengths: Lengths, reserved: int = 0) -> None:
        self.records, self.lengths, self._reserved = records, lengths, reserved
        self.count, self.length = records.records, lengths.room
        self.record_of = np.argsort(records.classes, kind="stable")
        self._room, uncut = lengths.room - reserved, records.lengths.sum(1)
        self.sizes = np.minimum(uncut, self._room)
        taken = lengths.virtual + reserved
        others = taken + int(records.lengths[:, ::2].sum(1).max())
        if others + max(len(records.fields), 1) > lengths.limit:
            raise ValueError(
                f"--model.sequence-length {lengths.limit} leaves no room for text beside the "
                f"{others} other tokens of a record, such as its prompt and its label. Raise it. "
                f"The longest record needs {taken + int(uncut.max())}."
            )
        self.description = f"classification by {self.method}"
        if cut := int((uncut > self._room).sum()):
            self.description += (
                f"; {cut:,} record(s) are cut to {lengths.limit} tokens by --model.sequence-length "
                f"(the longest needs {taken + int(uncut.max())})"
            )

    def parts(self, record: int) -> list[np.ndarray]:
        return cut_to(self.records.parts(record), self._room)

    def prompt(self, record: int) -> np.ndarray:
        return np.concatenate(self.parts(record))

    def for_batch(self, samples: Callable[[], Sequence[int]]) -> Self:
        narrowed, longest = copy.copy(self), int(self.sizes[self.record_of[samples()]].max())
        narrowed.length = self.lengths.holding(longest + self._reserved)
        return narrowed

    def shortage(self, needed: int) -> str:
        return too_few_records(self.records.name, "record")


class EncoderClasses(Classes):
    method = "a head on the first token"

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        parts = self.parts(record := self.record_of[number])
        types = np.repeat([0, 0, 0, 1, 1], [*map(len, parts)])
        return {
            "ids": padded(np.concatenate(parts), self.length),
            "token_type_ids": padded(types, self.length),
            "attention_mask": np.array(len(types), np.int32),
            "targets": np.array(self.records.classes[record]),
        }


class DecoderClasses(Classes):
    """`words` has each label's tokens, with the end token."""

    def __init__(self, records: LabelledRecords, lengths: Lengths, words: list[np.ndarray]) -> None:
        super().__init__(records, lengths, reserved=max(map(len, words)) - 1)
        self.words = words

    def prompt(self, record: int) -> np.ndarray:
        """The end token stands in for an empty prompt, as something must precede the label."""
        return tokens if len(tokens := super().prompt(record)) else self.words[0][-1:]

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        prompt = self.prompt(record := self.record_of[number])
        ids = np.concatenate([prompt, self.words[self.records.classes[record]]])
        return decoder_sample(ids, np.arange(len(ids)) >= len(prompt), self.length)


class EncoderDecoderClasses(Classes):
    """`words` is as above. The decoder has the lengths `outputs`, and begins with `start`."""

    def __init__(
        self,
        records: LabelledRecords,
        lengths: Lengths,
        words: list[np.ndarray],
        outputs: Lengths,
        start: int,
    ) -> None:
        super().__init__(records, lengths)
        if (longest := max(map(len, words))) > outputs.limit:
            raise ValueError(
                f"The longest label has {longest} tokens with its end token. Raise "
                f"--model.target-length from {outputs.limit} to at least that."
            )
        self.words, self.start = words, start
        self._output_length = outputs.holding(longest, shortest=8)

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        words = self.words[self.records.classes[record := self.record_of[number]]]
        lengths = self.length, self._output_length
        return encoder_decoder_sample(self.prompt(record), words, self.start, lengths)
