import hashlib
import json
import resource
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from helpers import PEERS, sequences_of
from jaxmp import load_tokenizer
from jaxmp.cli import main
from jaxmp.data import indexed
from jaxmp.data.batches import Batches
from jaxmp.data.corpus import open_corpus
from jaxmp.data.objectives import NextToken
from jaxmp.data.sources import find_sources

# These are the documents that megatron-core's builder was given.
DOCUMENTS = {
    "megatron-uint16": [[[1, 2, 3]], [[4, 5]]],
    "megatron-int32": [[[70000, 1], [2]], [[]], [[3, 4, 5, 6]]],
}


def corpus_of(*paths, vocab_size=2**17):
    return open_corpus(find_sources(paths), None, vocab_size=vocab_size)


@pytest.mark.parametrize(("name", "documents"), DOCUMENTS.items())
def test_megatrons_files_are_read_and_written_byte_for_byte(tmp_path, name, documents):
    dataset = indexed.IndexedDataset(PEERS / name)
    sequences = [sequence for document in documents for sequence in document]
    assert [x.tolist() for x in sequences_of(dataset)] == sequences
    assert dataset.documents == len(documents)
    with indexed.Writer(tmp_path / name, dataset[:].max() + 300) as writer:
        for document in documents:
            for sequence in document:
                writer.add(np.array(sequence))
                writer.end_sequence()
            writer.end_document()
        writer.finish()
    for file in (f"{name}.bin", f"{name}.idx"):
        assert (tmp_path / file).read_bytes() == (PEERS / file).read_bytes()


@pytest.mark.parametrize("endings", [[""], [".bin"], [".idx"], [".bin", ".idx"]])
def test_either_file_or_the_prefix_names_the_dataset(endings):
    corpus = corpus_of(*(PEERS / f"megatron-uint16{ending}" for ending in endings))
    assert corpus[:].tolist() == [1, 2, 3, 4, 5]


def test_a_folders_datasets_follow_each_other(tmp_path):
    for file in PEERS.glob("megatron-*"):
        shutil.copy(file, tmp_path / file.name.replace("-", ".v1."))
    (tmp_path / "README.md").write_text("About")
    corpus = corpus_of(tmp_path)
    assert corpus[5:9].tolist() == [5, 6, 1, 2]
    assert "Left out 1 file(s) beside prepared data" in corpus.remarks[0]


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        (".bin", lambda raw: raw[:-2], "is not the file that a.idx describes"),
        (".idx", lambda raw: raw[:-1], "has 81 bytes, but an index of 2 text sequences has 82"),
        (".idx", lambda raw: b"", "is not a Megatron index"),
        (".idx", lambda raw: raw[:9] + b"\2" + raw[10:], "has version 2"),
        (".idx", lambda raw: raw[:17] + b"\7" + raw[18:], "dtype code 7"),
        (".idx", None, "needs a.idx beside it"),
        (".bin", lambda raw: b"\xff\xff" + raw[2:], "holds the token id 65535"),
    ],
)
def test_damaged_files_are_named(tmp_path, ending, damage, message):
    for own in (".bin", ".idx"):
        raw = (PEERS / f"megatron-uint16{own}").read_bytes()
        if own != ending or damage:
            (tmp_path / f"a{own}").write_bytes(damage(raw) if own == ending else raw)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        corpus_of(tmp_path / "a", vocab_size=6)


def test_prepare_writes_the_tokens_that_training_would_make(tmp_path, capsys):
    text, tokenizer = PEERS.parent / "text.txt", PEERS / "tokenizer"
    command = ["prepare", str(text), "--tokenizer", str(tokenizer), "--out", str(tmp_path / "a.b")]
    assert main(command) == 0
    assert "348/348 bytes" in capsys.readouterr().out
    direct, prepared = (
        open_corpus(find_sources([path]), load_tokenizer(tokenizer))
        for path in (text, tmp_path / "a.b")
    )
    assert load_tokenizer(tokenizer).decode(prepared[:].tolist()[:-1]) == text.read_text()
    assert prepared.fingerprint() == direct.fingerprint()
    assert main(command) == 2
    assert "a.b.bin exists" in capsys.readouterr().err
    with pytest.raises(ValueError, match="was prepared with the tokenizer"):
        open_corpus(find_sources([tmp_path]), load_tokenizer("bytes"))


def test_a_failed_prepare_leaves_nothing(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{')
    assert main(["prepare", str(tmp_path / "a.jsonl"), "--out", str(tmp_path / "b")]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


@pytest.mark.parametrize("count", [1000, 9 * 2**20])
def test_changed_tokens_are_refused_and_fingerprints_stay(tmp_path, count):
    tokens = (np.arange(count) % 999).astype("<u2")
    with indexed.Writer(tmp_path / "a", 1000) as writer:
        writer.add(tokens)
        writer.end_sequence()
        writer.end_document()
        writer.finish()
    whole = hashlib.sha256(tokens.data).hexdigest()
    assert corpus_of(tmp_path).fingerprint() == whole
    changed = tokens.copy()
    changed[count // 9 : -count // 9] = 0
    changed.tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match=r"a\.bin has changed since it was prepared"):
        corpus_of(tmp_path)

    tokens.tofile(tmp_path / "a.bin")
    notes = json.loads((tmp_path / "a.jaxmp.json").read_text())
    sampled = notes.pop("sampled_sha256")
    (tmp_path / "a.jaxmp.json").write_text(json.dumps(notes))
    assert corpus_of(tmp_path).fingerprint() == whole
    (tmp_path / "a.jaxmp.json").unlink()
    starts = [n * (count - 2**13) // 1023 for n in range(1024)] if count > 2**23 else [0]
    pieces = np.concatenate([tokens[start : start + 2**13] for start in starts])
    assert corpus_of(tmp_path).fingerprint() == sampled == hashlib.sha256(pieces.data).hexdigest()


@pytest.mark.parametrize(
    "text",
    ["a" * 2**17, "a" * 1100, '{"text": "a"}\n' * 60],
    ids=["while writing", "in the last buffer", "in the index"],
)
def test_a_failed_write_names_its_path_and_the_fix(tmp_path, monkeypatch, capsys, text):
    (source := tmp_path / "in").write_text(text)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        status = main(["prepare", str(source), "--out", str(tmp_path / "x")])
        with pytest.raises(OSError, match=f"file in {tmp_path}: File too large.*TMPDIR.*prepare"):
            open_corpus(find_sources([source]), load_tokenizer("bytes"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    message = f"{tmp_path}/x.bin: File too large (see `ulimit -f`). Fix that, or use another --out"
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_a_source_that_cannot_be_read_is_no_failed_write(tmp_path, capsys):
    (tmp_path / "in").symlink_to(tmp_path / "gone")
    assert main(["prepare", str(tmp_path), "--out", str(tmp_path / "x")]) == 2
    assert f"error: {tmp_path}/in is a link to nothing" in capsys.readouterr().err


def test_stored_prepared_pairs_open_and_a_newer_format_is_refused(tmp_path):
    """`jaxmp prepare` wrote the fixture in format 1. Never remake it: users have such files."""
    folder = Path(shutil.copytree(PEERS.parent / "prepared-v1", tmp_path / "data"))
    corpus = corpus_of(folder)
    pairs = [[bytes(x.tolist()) for x in corpus.pair(n)] for n in range(corpus.pairs)]
    assert pairs == [[b"2+2", b"4"], [b"", b"nothing"]]
    notes = folder / "pairs.jaxmp.json"
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="has data format 99"):
        corpus_of(folder)


def test_batches_of_a_large_corpus_take_no_memory_for_its_size(tmp_path):
    with indexed.Writer(tmp_path / "a", 256) as writer:
        writer.tokens = 2**31 - 1
        writer.end_sequence()
        with (tmp_path / "a.bin").open("wb") as file:
            file.truncate(writer.tokens)  # The file is sparse, so it takes no room.
        writer.finish()

    def mapped():
        return int(Path("/proc/self/status").read_text().split("RssFile:")[1].split()[0]) * 1024

    before = mapped()
    tracemalloc.start()
    batches = Batches(NextToken(corpus_of(tmp_path), 8), size=64, val_fraction=0.5, seed=0)
    for step in range(100):
        batches.training(step)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + mapped() - before < 2**23
