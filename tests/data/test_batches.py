import json
import threading

import numpy as np
import pytest

from jaxmp import load_tokenizer
from jaxmp.data import objectives
from jaxmp.data.batches import Batches
from jaxmp.data.corpus import open_corpus
from jaxmp.data.order import Split, permutation
from jaxmp.data.prefetch import Prefetcher
from jaxmp.data.sources import find_sources
from jaxmp.data.supervised import DecoderPairs


def batches(seed=0):
    objective = objectives.NextToken(np.arange(252, dtype=np.uint8), 4)
    return Batches(objective, size=3, val_fraction=0.1, seed=seed)


def test_an_epoch_sees_every_token_but_the_held_out_once():
    epoch = [batches().training(step) for step in range(15)]
    assert all((batch["targets"] == batch["ids"] + 1).all() for batch in epoch)
    whole = [read(slice(None)) for read in batches().in_order(batches().held_out(8))]
    held_out = [batch["ids"][batch["mask"][:, 0], 0] for batch in whole]
    assert [len(rows) for rows in held_out] == [3, 2]
    starts = np.concatenate([batch["ids"][:, 0] for batch in epoch] + held_out)
    assert sorted(starts) == list(range(0, 250, 5))


def test_the_order_depends_on_seed_and_step_alone():
    used = batches()
    first, next_epoch = used.training(0)["ids"], used.training(15)["ids"]
    assert (used.training(0)["ids"] == first).all()
    assert (next_epoch != first).any()
    assert (batches(seed=1).training(0)["ids"] != first).any()


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_any_count_is_split_and_shuffled_without_a_gap_or_a_repeat(count):
    assert sorted(permutation(count, 0, 0, "computed")(np.arange(count))) == list(range(count))
    for fraction in (0.02, 0.3, 0.5):
        split = Split(count, fraction)
        samples = [*map(split.training_sample, range(split.kept))]
        samples += map(split.validation_sample, range(split.held_out))
        assert sorted(samples) == list(range(count))


def test_the_shuffle_is_even():
    firsts = [permutation(5, 0, epoch, "computed")(np.arange(2)) for epoch in range(2000)]
    _, counts = np.unique(firsts, axis=0, return_counts=True)
    assert len(counts) == 20
    assert ((counts - 100) ** 2 / 100).sum() < 44  # Chi-squared, 19 degrees of freedom, p = 0.001.
    order = permutation(10**5, 0, 0, "computed")(np.arange(10**5))
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01


def corruption(lengths, sentinels=100):
    return objectives.SpanCorruption(
        np.arange(1000, 9000),
        lengths,
        rate=0.15,
        mean_span=3,
        sentinels=range(999, 999 - sentinels, -1),
        start=7,
        end=1,
    )


@pytest.mark.parametrize(
    ("lengths", "sentinels"), [((512, 128), 100), ((512, 16), 100), ((64, 64), 2), ((3, 3), 100)]
)
def test_the_spans_fill_the_gaps_of_the_input(lengths, sentinels):
    sample = corruption(lengths, sentinels).sample(1, np.random.default_rng(0))
    *inputs, end = sample["encoder_ids"][: sample.get("attention_mask")]
    *outputs, other_end = sample["targets"][sample["mask"]]
    assert end == other_end == 1
    assert sample["decoder_ids"][sample["mask"]].tolist() == [7, *outputs]
    spans = {x[0]: x[1:] for x in np.split(outputs, np.flatnonzero(np.less(outputs, 1000)))[1:]}
    assert list(spans) == list(range(999, 999 - len(spans), -1))
    restored = np.concatenate([spans.get(x, [x]) for x in inputs])
    assert restored.tolist() == list(range(1000 + len(restored), 1000 + 2 * len(restored)))
    if lengths == (512, 128):  # These are the sizes in T5's own code.
        assert (len(restored), len(inputs) + 1, len(outputs) + 1) == (568, 512, 114)


def test_spans_are_new_in_each_epoch_and_the_same_for_any_rows_of_a_batch():
    batches = Batches(corruption((5000, 600)), size=2, val_fraction=0, seed=0)
    first, second = batches.training(0)["targets"], batches.training(0, np.array([1]))["targets"]
    assert (first[1] == second[0]).all()
    assert (first[0] != first[1]).any()  # The corpus has one sample.


def test_masked_tokens_and_swapped_segments():
    tokens = np.arange(10, 10 + 400 * 61)
    objective = objectives.MaskedTokens(
        tokens, 64, rate=0.15, order=True, start=1, separator=2, mask=3, vocabulary=10**6
    )
    batch = Batches(objective, size=400, val_fraction=0, seed=0).training(0)
    shown = np.take_along_axis(batch["ids"], batch["target_positions"], 1)
    assert batch["mask"].all()
    assert shown.shape == (400, 9)
    assert abs((shown == 3).mean() - 0.8) < 0.02
    assert abs((shown == batch["targets"]).mean() - 0.1) < 0.02
    assert abs(batch["sentence_order"].mean() - 0.5) < 0.1
    np.put_along_axis(batch["ids"], batch["target_positions"], batch["targets"], 1)
    for ids, types, swapped in zip(
        batch["ids"], batch["token_type_ids"], batch["sentence_order"], strict=True
    ):
        (start, *first, middle), (*second, end) = ids[types == 0], ids[types == 1]
        assert (start, middle, end) == (1, 2, 2)
        assert (np.diff(second + first if swapped else first + second) == 1).all()
    few = Batches(objective, size=8, val_fraction=0.005, seed=0)
    [read] = few.in_order(few.held_out(1))
    assert (read(slice(None))["sentence_order"] >= 0).tolist() == [True] * 2 + [False] * 6


@pytest.fixture
def pairs(tmp_path):
    records = [{"input": "ab", "output": "c"}, {"prompt": "abcdefgh", "completion": "ijklm"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return open_corpus(find_sources([tmp_path]), load_tokenizer("bytes"))


def as_text(sample):
    return {k: bytes(x.tolist()) if x.ndim else int(x) for k, x in sample.items()}


def test_pairs_for_an_encoder_and_a_decoder(pairs):
    objective = objectives.EncoderDecoderPairs(pairs, (4, 6), start=ord("^"), end=ord("$"))
    assert as_text(objective.sample(0, None)) == {
        "encoder_ids": b"ab$\0",
        "attention_mask": 3,
        "decoder_ids": b"^c\0\0\0\0",
        "targets": b"c$\0\0\0\0",
        "mask": b"\1\1\0\0\0\0",
    }
    long = as_text(objective.sample(1, None))
    assert (long["encoder_ids"], long["targets"]) == (b"abc$", b"ijklm$")
    assert (
        "1 input(s) are cut to 4 tokens by --model.sequence-length, and 0" in objective.description
    )


def test_pairs_for_a_decoder_have_their_loss_on_the_output(pairs):
    objective = DecoderPairs(pairs, 6, end=ord("$"))
    assert [as_text(objective.sample(n, None)) for n in range(2)] == [
        {"ids": b"abc$\0\0", "targets": b"bc$\0\0\0", "mask": b"\0\1\1\0\0\0"},
        {"ids": b"fghijk", "targets": b"ghijkl", "mask": b"\0\0\1\1\1\1"},
    ]
    assert "1 pair(s) are cut" in objective.description


def test_batches_are_made_ahead_and_an_error_comes_in_its_turn():
    is_ahead, taken = threading.Event(), []

    def make(step):
        if step == 3:
            is_ahead.set()
            raise OSError("bad disk")
        return step

    def take(batches):
        for batch in batches:
            assert is_ahead.wait(60)
            taken.append(batch)

    with Prefetcher(make, range(10**12)) as batches, pytest.raises(OSError, match="bad disk"):
        take(batches)
    assert taken == [0, 1, 2]
