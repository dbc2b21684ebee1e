"""Turns a corpus into training samples.

Text is cut into windows that do not overlap, and each window or input/output pair is one sample.
An objective that hides tokens draws them from the generator that it is given, and keeps no state.
A decoder's pairs and conversations are in `supervised.py`, and packing is in `packing.py`.

Span corruption (T5, Raffel et al. 2020) replaces random spans of a window by sentinel tokens. The
encoder reads "a b <0> e <1>", and the decoder learns "<0> c d <1> f". Masking (BERT, Devlin et al.
2019) picks single tokens to predict: 80% of them become [MASK], 10% a random id, and 10% stay.
Both hide the same number of tokens in every sample, so all samples have the same shapes.
"""

import abc
import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np

from jaxmp.data.corpus import Corpus
from jaxmp.data.ending import Ending
from jaxmp.data.order import Split, Splitting
from jaxmp.utils.ranges import Range

type Sample = dict[str, np.ndarray]
type Batch = dict[str, np.ndarray]


class Objective(abc.ABC):
    """Makes `count` samples, of which no two share a token. A run prints its `description`."""

    count: int
    description: str

    @abc.abstractmethod
    def sample(self, number: int, rng: np.random.Generator) -> Sample: ...

    @abc.abstractmethod
    def shortage(self, needed: int) -> str:
        """Returns the error message for a corpus that has fewer than `needed` samples."""

    def split(self, val_fraction: float) -> Splitting:
        """Returns which samples are for training, and which for validation."""
        if self.count < (needed := 2 if val_fraction else 1):
            raise ValueError(self.shortage(needed))
        return Split(self.count, val_fraction)

    def for_batch(self, samples: Callable[[], Sequence[int]]) -> "Objective":
        """Returns the objective that makes the rows of the global batch of `samples()`.

        It may pad them to a shorter length, which all processes then agree on.
        """
        return self

    def mask_padding(self, batch: Batch, is_real: np.ndarray) -> Batch:
        """Returns `batch` with no loss on the rows where `is_real` is false."""
        mask = batch.get("mask", np.ones(batch["targets"].shape, bool))
        return batch | {"mask": (mask.T & is_real).T}

    def abstract_batch(self, size: int) -> dict[str, jax.ShapeDtypeStruct]:
        sample = self.sample(0, np.random.default_rng(0))
        return {name: jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for name, x in sample.items()}


@dataclasses.dataclass
class _Windows(Objective):
    tokens: Corpus | np.ndarray

    def _set_width(self, width: int) -> None:
        self._width, self.count = width, len(self.tokens) // width

    def shortage(self, needed: int) -> str:
        name = f" {self.tokens.name}" if isinstance(self.tokens, Corpus) else ""
        return (
            f"The corpus{name} has {len(self.tokens)} tokens, but these sequences need at least "
            f"{needed * self._width}. Give more text, or lower --model.sequence-length."
        )

    def noting_the_rest(self) -> Self:
        """Adds to the description how many tokens lie after the last window."""
        if rest := len(self.tokens) % self._width:
            self.description += f"; the last {rest:,} token(s) fill no window, and are left out"
        return self

    def _window(self, number: int) -> np.ndarray:
        return self.tokens[number * self._width : (number + 1) * self._width].astype(np.int32)


class NextToken(_Windows):
    description = "next-token prediction"

    def __init__(self, tokens: Corpus | np.ndarray, length: int) -> None:
        super().__init__(tokens)
        self._set_width(length + 1)

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        window = self._window(number)
        return {"ids": window[:-1], "targets": window[1:]}


@dataclasses.dataclass
class SpanCorruption(_Windows):
    """Hides `rate` of a window's tokens, in spans of `mean_span` tokens on average.

    The window is the widest whose inputs and targets fit `lengths`, with a sentinel for each span.
    """

    lengths: Sequence[int]
    rate: float
    mean_span: float
    sentinels: Sequence[int]
    start: int
    end: int
    single_end: bool = True

    def __post_init__(self) -> None:
        if self._overflows(2):
            raise ValueError(
                "Span corruption needs a --model.sequence-length and a --model.target-length of at "
                f"least 3, not {self.lengths[0]} and {self.lengths[1]}."
            )
        self._set_width(1 + bisect.bisect(range(2, sum(self.lengths)), False, key=self._overflows))
        hidden, spans = self._sizes(self._width)
        self.description = f"span corruption: of {self._width} tokens, {hidden} in {spans} span(s)"

    def _sizes(self, width: int) -> tuple[int, int]:
        """Returns the number of hidden tokens, and of spans, in a window of `width` tokens."""
        hidden = min(max(round(width * self.rate), 1), width - 1)
        return hidden, max(min(round(hidden / self.mean_span), width - hidden), 1)

    def _overflows(self, width: int) -> bool:
        hidden, spans = self._sizes(width)
        needed = width - hidden + spans + 1, hidden + spans + 1, spans
        return any(np.greater(needed, (*self.lengths, len(self.sentinels))))

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        window, (total, spans) = self._window(number), self._sizes(self._width)
        kept = _random_lengths(len(window) - total, spans, rng)
        hidden = _random_lengths(total, spans, rng)
        # Kept and hidden spans alternate, and a kept one comes first.
        is_hidden = np.tile([False, True], spans).repeat(np.stack([kept, hidden], 1).ravel())
        inputs = np.insert(window[~is_hidden], kept.cumsum(), self.sentinels[:spans])
        outputs = np.insert(window[is_hidden], hidden.cumsum() - hidden, self.sentinels[:spans])
        sample = _ended(inputs, outputs, self)
        if sample["attention_mask"] == self.lengths[0]:  # Then no sample has any padding.
            del sample["attention_mask"]
        return sample


@dataclasses.dataclass
class MaskedTokens(_Windows):
    """Picks `rate` of the tokens to predict, in a sequence of the form "[CLS] text [SEP]".

    With `order` the form is "[CLS] first [SEP] second [SEP]", and half of the samples have their
    segments swapped. This is ALBERT's sentence order prediction, which Megatron's BERT uses too.
    """

    length: int
    rate: float
    order: bool
    start: int
    separator: int
    mask: int
    vocabulary: int
    single_end: bool = True

    def __post_init__(self) -> None:
        segments = 2 if self.order else 1
        label = "For masked tokens, --model.sequence-length"
        Range(at_least=1 + 2 * segments).check("model.sequence_length", self.length, label)
        self._set_width(self.length - 1 - segments)
        self._chosen = max(round(self._width * self.rate), 1)
        self._ending = Ending(self.separator, self.single_end)
        also = " and sentence order" if self.order else ""
        self.description = f"{self._chosen} masked token(s){also}"

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        window = self._window(number)
        # Separators that end the window move to its front, since another is about to follow it.
        segments, sample = [np.roll(window, self._ending.trailing(window))], {}
        if self.order:
            sample["sentence_order"] = swapped = np.array(rng.integers(2), np.int32)
            cut = int(rng.integers(1, self._width))
            segments = np.split(segments[0], [self._cut_near(segments[0], cut)])
            segments = segments[::-1] if swapped else segments
        closed = [np.concatenate([segment, [self.separator]]) for segment in segments]
        ids = np.concatenate([[self.start], *closed], dtype=np.int32)
        is_text = (ids != self.start) & (ids != self.separator)
        # Special tokens sort last. One that is chosen all the same stays as it is, with no loss.
        positions = np.argsort(rng.random(len(ids)) + ~is_text)[: self._chosen].astype(np.int32)
        targets, has_loss = ids[positions], is_text[positions]
        draw, random_ids = rng.random(self._chosen), rng.integers(0, self.vocabulary, self._chosen)
        ids[positions] = np.select(
            [~has_loss, draw < 0.8, draw < 0.9], [targets, self.mask, random_ids], targets
        )
        types = (np.arange(len(ids)) >= len(segments[0]) + 2).astype(np.int32)
        sample |= {"ids": ids, "token_type_ids": types, "target_positions": positions}
        return sample | {"targets": targets, "mask": has_loss}

    def mask_padding(self, batch: Batch, is_real: np.ndarray) -> Batch:
        if self.order:
            batch = batch | {"sentence_order": np.where(is_real, batch["sentence_order"], -1)}
        return super().mask_padding(batch, is_real)

    def _cut_near(self, window: np.ndarray, cut: int) -> int:
        """Returns the index nearest to `cut` that does not follow a separator."""
        if not self._ending.trailing(window[:cut]):
            return cut
        allowed = np.flatnonzero(window[:-1] != self.separator) + 1
        return int(min(allowed, key=lambda index: abs(index - cut), default=cut))


@dataclasses.dataclass
class EncoderDecoderPairs(Objective):
    """The encoder reads the input and the decoder learns the output. A long one loses its end."""

    corpus: Corpus
    lengths: Sequence[int]
    start: int
    end: int
    single_end: bool = True

    def __post_init__(self) -> None:
        self.count, lengths = self.corpus.pairs, self.lengths
        long_inputs = self.corpus.count_pairs(lambda inputs, _: inputs >= lengths[0])
        long_outputs = self.corpus.count_pairs(lambda _, outputs: outputs >= lengths[1])
        self.description = (
            f"outputs from inputs; {long_inputs:,} input(s) are cut to {lengths[0]} tokens by "
            f"--model.sequence-length, and {long_outputs:,} output(s) to {lengths[1]} by "
            "--model.target-length"
        )

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        return _ended(*self.corpus.pair(number), self)

    def shortage(self, needed: int) -> str:
        return too_few_records(self.corpus.name, "pair")


def too_few_records(name: str, noun: str) -> str:
    return (
        f"{name} has one {noun}, which is too few to hold one out. Give more, or set "
        "--val-fraction 0."
    )


def _ended(
    inputs: np.ndarray, outputs: np.ndarray, objective: SpanCorruption | EncoderDecoderPairs
) -> Sample:
    """Truncates both sides, and gives each its end token."""
    ending, lengths = Ending(objective.end, objective.single_end), objective.lengths
    inputs = ending.append_to(inputs[: lengths[0] - 1])
    outputs = ending.append_to(outputs[: lengths[1] - 1])
    return encoder_decoder_sample(inputs, outputs, objective.start, lengths)


def encoder_decoder_sample(
    inputs: np.ndarray, outputs: np.ndarray, start: int, lengths: Sequence[int]
) -> Sample:
    """Pads both sides, and shifts the outputs right, after `start`, to feed the decoder."""
    return {
        "encoder_ids": padded(inputs, lengths[0]),
        "attention_mask": np.array(len(inputs), np.int32),
        "decoder_ids": padded(np.concatenate([[start], outputs[:-1]]), lengths[1]),
        "targets": padded(outputs, lengths[1]),
        "mask": np.arange(lengths[1]) < len(outputs),
    }


def padded(tokens: np.ndarray, length: int) -> np.ndarray:
    row = np.zeros(length, np.int32)
    row[: len(tokens)] = tokens
    return row


def _random_lengths(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `count` positive lengths that add up to `total`. All ways are equally likely."""
    cuts = np.sort(rng.permutation(total - 1)[: count - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)
