"""Makes the rows in which a language model scores every label's words after a record's prompt.

A label's score is the log-probability of its tokens and the end token, which tells "card" from
"card fee". One forward pass for each label would repeat the prompt each time. Instead the labels
are packed into one row, as segments that all see the prompt and not each other:

    Text: Where is my card?  Label  (padding)  : card  : card fee  : top up

The prompt's last token begins each segment. In an encoder-decoder the segments are the decoder's
row, and its start token begins each. Labels that do not fit one row take several.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from jaxmp.data.classes import DecoderClasses, EncoderDecoderClasses
from jaxmp.data.objectives import Objective, Sample, padded
from jaxmp.nn.attention_inputs import SHARED_SEGMENT

_MOST_LABEL_TOKENS = 1024
"""A row has about this many at most, since attention's cost grows with its square."""
_MULTIPLE = 32


class _LabelRows(Objective):
    """Has `groups` consecutive rows for each sample of `classes`, with at most `room` label tokens.

    A row's last `width` positions have the labels. "targets" has their tokens, and "classes" says
    to which label each belongs, or is -1 for padding.
    """

    description = "the scores of all labels"

    def __init__(self, classes: DecoderClasses | EncoderDecoderClasses, room: int) -> None:
        self._classes, words = classes, classes.words
        room = min(room, max(_MOST_LABEL_TOKENS, *map(len, words)))
        self._members: list[list[int]] = [[]]
        sizes = [0]
        for number, tokens in enumerate(words):
            if sizes[-1] + len(tokens) > room:
                self._members.append([])
                sizes.append(0)
            self._members[-1].append(number)
            sizes[-1] += len(tokens)
        self.groups, self.width = len(sizes), max(sizes)
        self.count = classes.count * self.groups

    def shortage(self, needed: int) -> str:
        return self._classes.shortage(needed)

    def _prompt(self, number: int) -> np.ndarray:
        return self._classes.prompt(self._classes.record_of[number // self.groups])

    def _labels(self, number: int, first: int) -> tuple[np.ndarray, Sample]:
        """Returns the ids of a row's labels, each of which follows `first`, and their targets."""
        members = self._members[number % self.groups]
        words = [self._classes.words[member] for member in members]
        ids = np.concatenate([x for tokens in words for x in ([first], tokens[:-1])])
        classes = padded(np.repeat(members, [*map(len, words)]) + 1, self.width) - 1
        targets = padded(np.concatenate(words), self.width)
        return padded(ids, self.width), {"targets": targets, "classes": classes}


class DecoderLabelRows(_LabelRows):
    """`positions` is the longest sequence that the model allows, if it has a limit."""

    def __init__(self, classes: DecoderClasses, positions: int | None) -> None:
        _, virtual, unit = classes.lengths
        self._most = (positions or 2**31) // unit * unit - virtual
        super().__init__(classes, self._most - _shared(classes.sizes))
        self._length = self._holding(classes.sizes)

    def for_batch(self, samples: Callable[[], Sequence[int]]) -> Self:
        records = self._classes.record_of[np.array(samples()) // self.groups]
        narrowed = copy.copy(self)
        narrowed._length = self._holding(self._classes.sizes[records])
        return narrowed

    def _holding(self, prompts: np.ndarray) -> int:
        """Returns a row length for prompts of these sizes. Few lengths mean few compilations."""
        _, virtual, unit = self._classes.lengths
        prefix = max(2 ** (_shared(prompts) - 1).bit_length(), _MULTIPLE)
        length = _rounded_up(virtual + prefix + self.width, math.lcm(unit, _MULTIPLE))
        return min(length - virtual, self._most)

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        prompt, prefix = self._prompt(number), self._length - self.width
        ids, sample = self._labels(number, prompt[-1])
        segments = np.where(np.arange(prefix) < len(prompt) - 1, SHARED_SEGMENT, -2)
        return sample | {
            "ids": np.concatenate([padded(prompt[:-1], prefix), ids]),
            "segment_ids": np.concatenate([segments, sample["classes"]], dtype=np.int32),
        }


class EncoderDecoderLabelRows(_LabelRows):
    def __init__(self, classes: EncoderDecoderClasses) -> None:
        super().__init__(classes, room=2**31)
        self._start = classes.start
        self.width = _rounded_up(self.width, math.lcm(classes.lengths.unit, 8))

    def for_batch(self, samples: Callable[[], Sequence[int]]) -> Self:
        narrowed = copy.copy(self)
        narrowed._classes = self._classes.for_batch(lambda: [n // self.groups for n in samples()])
        return narrowed

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        prompt, (ids, sample) = self._prompt(number), self._labels(number, self._start)
        return sample | {
            "encoder_ids": padded(prompt, self._classes.length),
            "attention_mask": np.array(len(prompt), np.int32),
            "decoder_ids": ids,
            "decoder_segment_ids": sample["classes"],
        }


def _shared(prompts: np.ndarray) -> int:
    """Returns how many tokens the longest of these prompts shares among its labels."""
    return max(int(prompts.max()) - 1, 0)


def _rounded_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
