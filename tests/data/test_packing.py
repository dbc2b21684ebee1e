import struct

import jax
import numpy as np
import pytest

from chats import LLAMA, batches_of, chat, segments, task_of, write
from commands import tiny_run, train
from helpers import PEERS
from jaxmp.cli.settings import parse_train
from jaxmp.data import indexed, packing
from jaxmp.data.bin_packing import fill_bins
from jaxmp.data.corpus import open_corpus
from jaxmp.data.sources import find_sources
from jaxmp.plan import abstract_run
from tiny_models import make_model

LENGTHS = {
    "uniform": lambda rng, count: rng.integers(20, 200, count),
    "narrow": lambda rng, count: rng.integers(60, 100, count),
    "long tail": lambda rng, count: rng.lognormal(4.5, 1, count).astype(int).clip(1, 1024),
    "two kinds": lambda rng, count: rng.choice([30, 160], count) + rng.integers(0, 20, count),
}


@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize("count", [1, 2, 7, 3000])
def test_each_sample_gets_one_bin_and_little_room_is_left(kind, count):
    lengths = LENGTHS[kind](np.random.default_rng(0), count)
    order, sizes = fill_bins(lengths, 1024)
    assert sorted(order) == list(range(count))
    assert sizes.min() > 0
    loads = [x.sum() for x in np.split(lengths[order], sizes.cumsum()[:-1])]
    assert max(loads) <= 1024
    assert len(loads) <= np.ceil(lengths.sum() / 1024 * 1.01)


def records_of(kind, count):
    """Each has its own number, and the second half of the file has longer answers of "b"."""
    texts = [
        (f"{n}?", "b" * (9 + n % 5) if 2 * n >= count else "a" * (1 + n % 3)) for n in range(count)
    ]
    return [chat(*x) if kind == "chats" else {"input": x[0], "output": x[1]} for x in texts]


def tasks(tmp_path, kind, count, flags=""):
    """Returns the task packed and unpacked. Pairs are GPT's, with bytes and so with no template."""
    data = write(tmp_path / "a.jsonl", records_of(kind, count))
    flags = f"{LLAMA * (kind == 'chats')} --data {data} --model.sequence-length 96 {flags}"
    return [task_of(tmp_path / "run", f"{flags} --{x}") for x in ("pack", "no-pack")]


def epoch(task, number=0):
    batches, rows = batches_of(task), task.objective().split(task.config.val_fraction).kept
    assert task.config.global_batch == 1
    return [batches.training(number * rows + step) for step in range(rows)]


def held_out(task):
    batches = batches_of(task)
    return [read(slice(None)) for read in batches.in_order(batches.held_out(None))]


@pytest.mark.parametrize(("kind", "count"), [("chats", 200), ("pairs", 200), ("chats", 2)])
def test_an_epoch_and_validation_have_the_same_samples_packed_or_not(
    tmp_path, monkeypatch, kind, count
):
    monkeypatch.setattr(packing, "_POOL", 128)
    packed, plain = tasks(tmp_path, kind, count, "--global-batch 1")
    everything = []
    for read in (epoch, held_out):
        found, expected = ([x for b in read(task) for x in segments(b)] for task in (packed, plain))
        assert sorted(found) == sorted(expected)
        everything += found
    assert len(set(everything)) == len(everything) == count
    assert sorted(map(segments, epoch(packed, 1))) == sorted(map(segments, epoch(packed)))


def test_the_reported_padding_is_that_of_the_batches(tmp_path):
    task, _ = tasks(tmp_path, "chats", 400, "--global-batch 1")
    batches = epoch(task)
    share = np.mean([batch["targets"] == 0 for batch in batches])  # No text has the id 0.
    assert 0 < share < 0.03
    assert task.objective().description.endswith(
        f"360 training sample(s) are packed into {len(batches)} sequence(s), "
        f"with {share:.1%} padding"
    )


def test_a_sorted_file_gives_mixed_sequences_that_depend_on_the_seed(tmp_path):
    task, _ = tasks(tmp_path, "pairs", 400, "--global-batch 1")
    rows = [set(batch["targets"][0].tolist()) for batch in epoch(task)]
    assert np.mean([{ord("a"), ord("b")} <= row for row in rows]) > 0.9
    other, _ = tasks(tmp_path, "pairs", 400, "--global-batch 1 --seed 1")
    assert sorted(map(segments, epoch(other))) != sorted(map(segments, epoch(task)))
    assert list(map(segments, held_out(other))) == list(map(segments, held_out(task)))


def test_some_rows_are_read_alone_and_equal_those_of_the_whole_batch(tmp_path, monkeypatch):
    task, again = (tasks(tmp_path, "chats", 100)[0] for _ in range(2))
    whole, batches, read = batches_of(task).training(7), batches_of(again), []
    real = again.corpus.conversation
    monkeypatch.setattr(again.corpus, "conversation", lambda *x: read.append(x) or real(*x))
    part = batches.training(7, np.array([2]))
    assert {k: x.tolist() for k, x in part.items()} == {
        k: x[2:3].tolist() for k, x in whole.items()
    }
    assert len(read) == len(segments(part))


@jax.jit
def loss_and_count(model, batch):
    return model.loss(batch), model.count(batch)


def totals(model, batches):
    return np.sum([loss_and_count(model, batch) for batch in batches], axis=0, dtype=np.float64)


@pytest.mark.parametrize(("kind", "family"), [("chats", "llama"), ("pairs", "gpt")])
def test_the_loss_is_that_of_the_same_samples_unpacked(tmp_path, kind, family):
    packed, plain = map(held_out, tasks(tmp_path, kind, 40, "--val-fraction 0.5"))
    model = make_model(family=family, layers=1, vocab_size=128, sequence_length=96)
    assert len(packed) < len(plain)
    found, expected = totals(model, packed), totals(model, plain)
    assert found[1] == expected[1]
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-6)
    joined = [batch | {"segment_ids": 0 * batch["segment_ids"]} for batch in packed]
    assert abs(totals(model, joined)[0] / expected[0] - 1) > 1e-4


def write_dataset(prefix, documents):
    with indexed.Writer(prefix, 2**16) as writer:
        for sequences in documents:
            for tokens in sequences:
                writer.add(np.array(tokens, int))
                writer.end_sequence()
            writer.end_document()
        writer.finish()
    prefix.with_suffix(".jaxmp.json").unlink()


@pytest.mark.parametrize("length", [1, 4, 7, 60])
def test_windows_are_cut_between_documents_and_not_between_sequences(tmp_path, monkeypatch, length):
    """Each token is its document's number. Some documents and sequences are empty."""
    monkeypatch.setattr(indexed, "_SEARCH_BLOCK", 3)
    rng = np.random.default_rng(0)
    documents = [[[n] * rng.integers(6) for _ in range(rng.integers(4))] for n in range(90)]
    for name, part in zip("abc", (documents[:40], documents[40:41], documents[41:]), strict=True):
        write_dataset(tmp_path / name, [*part, [], [[]]])
    corpus = open_corpus(find_sources([tmp_path]), None, vocab_size=90)
    objective = packing.PackedDocuments(corpus, length)
    assert objective.count > 2
    for number in range(objective.count):
        sample = objective.sample(number, None)
        assert (sample["mask"] == (sample["ids"] == sample["targets"])).all()
        assert ((np.diff(sample["segment_ids"]) != 0) == (np.diff(sample["ids"]) != 0)).all()


def test_the_documents_of_megatrons_own_files():
    """The boundaries are read from the index here by its layout, with none of jaxmp's code."""
    raw = (PEERS / "megatron-int32.idx").read_bytes()
    sequences, count = struct.unpack_from("<QQ", raw, 18)
    starts = np.frombuffer(raw, "<i8", sequences, 34 + 4 * sequences) // 4
    expected = starts[np.frombuffer(raw, "<i8", count, 34 + 12 * sequences)[1:-1]]
    corpus = open_corpus(find_sources([PEERS / "megatron-int32"]), None, vocab_size=2**20)
    sample = packing.PackedDocuments(corpus, len(corpus) - 1).sample(0, None)
    assert len(expected)
    assert (np.flatnonzero(~sample["mask"]) + 1).tolist() == np.unique(expected).tolist()


def test_packing_is_llamas_default_and_a_plan_traces_it(tmp_path):
    for flags, packs in {"llama-tiny": 1, "llama-tiny --no-pack": 0, "": 0, "--pack": 1}.items():
        config = parse_train([*flags.split(), "--out", str(tmp_path)])
        assert ("segment_ids" in abstract_run.batch_types(config)) == config.pack == packs


@pytest.mark.parametrize("preset", ["t5-tiny", "bert-tiny"])
@pytest.mark.parametrize("flag", ["--pack", "--chat-template chatml"])
def test_only_a_decoder_packs_or_chats(tmp_path, preset, flag):
    with pytest.raises(ValueError, match=f"{flag.split()[0]} works for decoder-only models"):
        parse_train(tiny_run(tmp_path, f"{preset} {flag}")).check()


def test_one_sample_cannot_be_both_trained_on_and_held_out(tmp_path, capsys):
    data = write(tmp_path / "a.jsonl", [{"input": "a", "output": "b"}])
    assert train(tmp_path / "run", f"--data {data} --pack") == 2
    assert "has one pair, which is too few to hold one out" in capsys.readouterr().err
