"""Makes a decoder's samples for supervised fine-tuning, in which only some tokens have a loss."""

import abc
from collections.abc import Iterator

import numpy as np

from jaxmp.data.corpus import Corpus
from jaxmp.data.ending import Ending
from jaxmp.data.objectives import Objective, Sample, padded, too_few_records


class Supervised(Objective):
    """Puts each record in a sequence of its own.

    A sample of n tokens takes n - 1 positions, since its first token is no target and its last is
    no input. So it may have `length` + 1 tokens.
    """

    def __init__(self, corpus: Corpus, length: int) -> None:
        self.corpus, self.length = corpus, length

    @abc.abstractmethod
    def tokens(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a sample's ids, cut to fit, and booleans that are true at the trained ones."""

    @abc.abstractmethod
    def sizes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields, in chunks, each sample's number of tokens and of trained tokens.

        They come from the index alone. `tokens` may return fewer, but never more.
        """

    def trained_share(self) -> float:
        tokens, trained = np.sum([(x.sum(), y.sum()) for x, y in self.sizes()], axis=0)
        return float(trained / tokens)

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        return decoder_sample(*self.tokens(number), self.length)


def decoder_sample(ids: np.ndarray, is_trained: np.ndarray, length: int) -> Sample:
    """Pads up to `length` + 1 tokens, and shifts them by one to make the targets."""
    ids, is_trained = padded(ids, length + 1), padded(is_trained, length + 1)
    return {"ids": ids[:-1], "targets": ids[1:], "mask": is_trained[1:].astype(bool)}


class DecoderPairs(Supervised):
    """Joins an input, its output and the end token, with the loss on the last two.

    If a pair is too long, the input loses its start, down to half of the sequence, and then the
    output loses its end. The token `start` comes first even so. Without one, the end token stands
    in for an empty input.
    """

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        end: int,
        single_end: bool = True,
        start: int | None = None,
    ) -> None:
        super().__init__(corpus, length)
        self.count, self._ending = corpus.pairs, Ending(end, single_end)
        self._start = np.array([] if start is None else [start], np.int32)
        cut = corpus.count_pairs(lambda inputs, outputs: self._prompts(inputs) + outputs > length)
        self.description = (
            f"outputs after inputs; {cut:,} pair(s) are cut to {length} tokens by "
            "--model.sequence-length"
        )

    def tokens(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        prompt, output = self.corpus.pair(number)
        output = self._ending.append_to(output)
        if np.array_equal(prompt[:1], self._start):  # The input spells the token out.
            prompt = prompt[1:]
        dropped = max(len(self._start) + len(prompt) - self._room(len(output)), 0)
        prompt = np.concatenate([self._start, prompt[dropped:]])
        prompt = prompt if len(prompt) else np.array([self._ending.token])
        ids = np.concatenate([prompt, output])[: self.length + 1]
        return ids, np.arange(len(ids)) >= len(prompt)

    def sizes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for inputs, outputs in self.corpus.pair_lengths():
            prompts = np.minimum(self._prompts(inputs), self._room(outputs + 1))
            tokens = np.minimum(prompts + outputs + 1, self.length + 1)
            yield tokens, tokens - prompts

    def shortage(self, needed: int) -> str:
        return too_few_records(self.corpus.name, "pair")

    def _prompts(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs + len(self._start)).clip(1)

    def _room(self, outputs: np.ndarray | int) -> np.ndarray:
        """Returns how many tokens an input may keep before an output of this length."""
        return np.maximum(self.length + 1 - outputs, max(self.length // 2, 1))


class Conversations(Supervised):
    """Takes the loss on the assistant's turns.

    A conversation that is too long loses its end, so each trained token keeps all that precedes
    it, the system prompt included. One whose first answer starts beyond the cut is left out.
    """

    def __init__(self, corpus: Corpus, length: int) -> None:
        super().__init__(corpus, length)
        left_out, cut, longest, first = [], 0, 0, 0
        for tokens, trained in self._uncut_sizes():
            left_out.append(first + np.flatnonzero(trained == 0))
            cut += int(((tokens > length + 1) & (trained > 0)).sum())
            longest, first = max(longest, int(tokens.max())), first + len(tokens)
        numbers = np.concatenate(left_out)
        self._kept_before = numbers - np.arange(len(numbers))
        self.count = first - len(numbers)
        if not self.count:
            raise ValueError(
                f"{corpus.name} has nothing to train on: no assistant's turn starts within the "
                f"first {length} tokens of its conversation. Raise --model.sequence-length. The "
                f"longest conversation needs {longest - 1}."
            )
        self.description = "the assistant's turns"
        if cut or len(numbers):
            self.description += (
                f"; {cut:,} conversation(s) are cut to {length} tokens by --model.sequence-length, "
                f"and {len(numbers):,} left out as no answer starts within those (the longest "
                f"needs {longest - 1})"
            )

    def tokens(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        skipped = int(np.searchsorted(self._kept_before, number, side="right"))
        return self.corpus.conversation(number + skipped, self.length + 1)

    def sizes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for tokens, trained in self._uncut_sizes():
            yield np.minimum(tokens, self.length + 1)[trained > 0], trained[trained > 0]

    def shortage(self, needed: int) -> str:
        return too_few_records(self.corpus.name, "conversation to train on")

    def _uncut_sizes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each conversation's tokens, and the trained ones that are left after the cut."""
        for lengths, boundaries in self.corpus.sequences_by_document():
            offsets = np.append(0, lengths.cumsum(dtype=np.int64))
            first = boundaries[:-1].repeat(np.diff(boundaries))  # That of each one's document.
            starts, stops = (
                (x - offsets[first]).clip(1, self.length + 1) for x in (offsets[:-1], offsets[1:])
            )
            is_trained = (np.arange(len(lengths)) - first) % 2
            trained = np.append(0, ((stops - starts) * is_trained).cumsum())
            yield np.diff(offsets[boundaries]), np.diff(trained[boundaries])
