"""How a corpus becomes samples: next tokens, corrupted spans, masked tokens, and pairs."""

import abc
import bisect
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from jaxmp.data.corpus import Corpus
from jaxmp.data.ending import Ending

type Sample = dict[str, np.ndarray]


class Tokens(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class Objective(abc.ABC):
    """`count` samples, of which no two share a token."""

    count: int
    description: str

    @abc.abstractmethod
    def sample(self, number: int, noise: np.random.Generator) -> Sample: ...

    @abc.abstractmethod
    def shortage(self, needed: int) -> str:
        """The error for a corpus that has fewer samples."""


class _Windows(Objective):
    def __init__(self, tokens: Tokens, width: int) -> None:
        self._tokens, self._width, self.count = tokens, width, len(tokens) // width

    def shortage(self, needed: int) -> str:
        name = f" {self._tokens.name}" if isinstance(self._tokens, Corpus) else ""
        return (
            f"The corpus{name} has {len(self._tokens)} tokens, but these sequences need at least "
            f"{needed * self._width}. Give more text, or lower --model.sequence-length."
        )

    def _window(self, number: int) -> np.ndarray:
        return self._tokens[number * self._width : (number + 1) * self._width].astype(np.int32)


class NextToken(_Windows):
    description = "next-token prediction"

    def __init__(self, tokens: Tokens, length: int) -> None:
        super().__init__(tokens, length + 1)

    def sample(self, number: int, noise: np.random.Generator) -> Sample:
        window = self._window(number)
        return {"ids": window[:-1], "targets": window[1:]}


class SpanCorruption(_Windows):
    """T5's pretraining. A sentinel stands for each span that the encoder does not see.

    The decoder gives each sentinel and its span, then the end token. A sample takes as many
    tokens as let both sides fit their `lengths`, and as there are sentinels for.
    """

    def __init__(
        self,
        tokens: Tokens,
        lengths: Sequence[int],
        *,
        rate: float,
        mean_span: float,
        sentinels: Sequence[int],
        start: int,
        end: int,
        single_end: bool = True,
    ) -> None:
        def sizes(width: int) -> tuple[int, int]:
            hidden = min(max(round(width * rate), 1), width - 1)
            return hidden, max(min(round(hidden / mean_span), width - hidden), 1)

        def overflows(width: int) -> bool:
            hidden, spans = sizes(width)
            needed = width - hidden + spans + 1, hidden + spans + 1, spans
            return any(np.greater(needed, (*lengths, len(sentinels))))

        if overflows(2):
            raise ValueError(
                "Span corruption needs a --model.sequence-length and a --model.target-length of at "
                f"least 3, not {lengths[0]} and {lengths[1]}."
            )
        width = 1 + bisect.bisect(range(2, sum(lengths)), False, key=overflows)
        super().__init__(tokens, width)
        self._hidden, self._spans = sizes(width)
        self._sentinels = np.array(sentinels[: self._spans], np.int32)
        self._lengths, self._start, self._end = lengths, start, Ending(end, single_end)
        self.description = (
            f"span corruption: of {width} tokens, {self._hidden} in {self._spans} span(s)"
        )

    def sample(self, number: int, noise: np.random.Generator) -> Sample:
        window = self._window(number)
        kept, hidden = (
            _random_lengths(total, self._spans, noise)
            for total in (len(window) - self._hidden, self._hidden)
        )
        is_hidden = np.tile([False, True], self._spans).repeat(np.stack([kept, hidden], 1).ravel())
        inputs = np.insert(window[~is_hidden], kept.cumsum(), self._sentinels)
        outputs = np.insert(window[is_hidden], hidden.cumsum() - hidden, self._sentinels)
        sample = _encoder_decoder(inputs, outputs, self._lengths, self._start, self._end)
        if sample["attention_mask"] == self._lengths[0]:  # Then that holds for every sample.
            del sample["attention_mask"]
        return sample


class MaskedTokens(_Windows):
    """BERT's pretraining, on [CLS] first [SEP] second [SEP], or with no `order` on one segment.

    Of the chosen tokens 80% become [MASK], 10% become any id, and 10% stay. With `order`, half of
    the samples have their segments swapped.
    """

    def __init__(
        self,
        tokens: Tokens,
        length: int,
        *,
        rate: float,
        order: bool,
        start: int,
        separator: int,
        mask: int,
        vocabulary: int,
        single_end: bool = True,
    ) -> None:
        if length < (least := 3 + 2 * order):
            raise ValueError(f"BERT needs a --model.sequence-length from {least}, not {length}.")
        super().__init__(tokens, length - 2 - order)
        self._chosen, self._order = max(round(self._width * rate), 1), order
        self._start, self._separator, self._mask = start, separator, mask
        self._vocabulary, self._end = vocabulary, Ending(separator, single_end)
        self.description = f"{self._chosen} masked token(s)" + " and sentence order" * order

    def sample(self, number: int, noise: np.random.Generator) -> Sample:
        window = self._window(number)
        # A segment gets a separator of its own. One that ends a document must not stand before it.
        segments, sample = [np.roll(window, self._end.trailing(window))], {}
        if self._order:
            sample["sentence_order"] = swapped = np.array(noise.integers(2), np.int32)
            cut = int(noise.integers(1, self._width))
            segments = np.split(segments[0], [self._cut_near(segments[0], cut)])
            segments = segments[::-1] if swapped else segments
        framed = [[self._start], *(part for x in segments for part in (x, [self._separator]))]
        ids = np.concatenate(framed, dtype=np.int32)
        is_text = (ids != self._start) & (ids != self._separator)
        positions = np.argsort(noise.random(len(ids)) + ~is_text)[: self._chosen].astype(np.int32)
        targets, counts = ids[positions], is_text[positions]
        fate, others = noise.random(self._chosen), noise.integers(0, self._vocabulary, self._chosen)
        ids[positions] = np.select(
            [~counts, fate < 0.8, fate < 0.9], [targets, self._mask, others], targets
        )
        types = (np.arange(len(ids)) >= len(segments[0]) + 2).astype(np.int32)
        sample |= {"ids": ids, "token_type_ids": types, "target_positions": positions}
        return sample | {"targets": targets, "mask": counts}

    def _cut_near(self, window: np.ndarray, cut: int) -> int:
        """Returns the nearest place to cut `window` that does not follow a separator."""
        if not self._end.trailing(window[:cut]):
            return cut
        places = np.flatnonzero(window[:-1] != self._separator) + 1
        return int(min(places, key=lambda place: abs(place - cut), default=cut))


class _Pairs(Objective):
    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self.count = corpus, corpus.pairs

    def shortage(self, needed: int) -> str:
        return (
            f"{self._corpus.name} has one pair, which is too few to hold one out. Give more, or "
            "set --val-fraction 0."
        )


class EncoderDecoderPairs(_Pairs):
    """An input and its output each lose their tail if they are too long, and get the end token."""

    def __init__(
        self,
        corpus: Corpus,
        lengths: Sequence[int],
        *,
        start: int,
        end: int,
        single_end: bool = True,
    ) -> None:
        super().__init__(corpus)
        self._lengths, self._start, self._end = lengths, start, Ending(end, single_end)
        inputs = corpus.count_pairs(lambda given, _: given >= lengths[0])
        outputs = corpus.count_pairs(lambda _, wanted: wanted >= lengths[1])
        self.description = (
            f"outputs from inputs; {inputs:,} input(s) are cut to {lengths[0]} tokens by "
            f"--model.sequence-length, and {outputs:,} output(s) to {lengths[1]} by "
            "--model.target-length"
        )

    def sample(self, number: int, noise: np.random.Generator) -> Sample:
        given, wanted = self._corpus.pair(number)
        return _encoder_decoder(given, wanted, self._lengths, self._start, self._end)


class DecoderPairs(_Pairs):
    """An input, its output and the end token in one sequence, with the loss on the last two.

    Of a pair that is too long the input loses its start, down to half of the sequence, and then
    the output its tail. An empty input is the end token.
    """

    def __init__(self, corpus: Corpus, length: int, *, end: int, single_end: bool = True) -> None:
        super().__init__(corpus)
        self._length, self._end = length, Ending(end, single_end)
        cut = corpus.count_pairs(lambda given, wanted: np.maximum(given, 1) + wanted > length)
        self.description = (
            f"outputs after inputs; {cut:,} pair(s) are cut to {length} tokens by "
            "--model.sequence-length"
        )

    def sample(self, number: int, noise: np.random.Generator) -> Sample:
        given, wanted = self._corpus.pair(number)
        wanted = self._end.closed(wanted)
        room = max(self._length + 1 - len(wanted), self._length // 2, 1)
        given = given[-room:] if len(given) else np.array([self._end.token])
        tokens = np.concatenate([given, wanted])[: self._length + 1]
        padded, places = _padded(tokens, self._length + 1), np.arange(1, self._length + 1)
        is_output = (places >= len(given)) & (places < len(tokens))
        return {"ids": padded[:-1], "targets": padded[1:], "mask": is_output}


def _encoder_decoder(
    inputs: np.ndarray, outputs: np.ndarray, lengths: Sequence[int], start: int, end: Ending
) -> Sample:
    inputs, outputs = (
        end.closed(x[: length - 1]) for x, length in zip((inputs, outputs), lengths, strict=True)
    )
    return {
        "encoder_ids": _padded(inputs, lengths[0]),
        "attention_mask": np.array(len(inputs), np.int32),
        "decoder_ids": _padded(np.append(start, outputs[:-1]), lengths[1]),
        "targets": _padded(outputs, lengths[1]),
        "mask": np.arange(lengths[1]) < len(outputs),
    }


def _padded(tokens: np.ndarray, length: int) -> np.ndarray:
    padded = np.zeros(length, np.int32)
    padded[: len(tokens)] = tokens
    return padded


def _random_lengths(total: int, parts: int, noise: np.random.Generator) -> np.ndarray:
    """Any way to cut `total` into `parts` that are not empty is equally likely."""
    cuts = np.sort(noise.permutation(total - 1)[: parts - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)
