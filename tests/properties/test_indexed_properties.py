"""The reader of Megatron's .idx gives the tokens that were written, or names the damaged file."""

import itertools
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import sequences_of
from jaxmp.data import indexed
from jaxmp.data.corpus import open_corpus
from jaxmp.data.sources import find_sources
from properties.seeded import seeded

CODES = {1: "B", 2: "b", 3: "h", 4: "i", 5: "q", 8: "H"}
HEADER = 34
VOCABULARY = 2**31 - 1


@st.composite
def datasets(draw):
    code = draw(st.sampled_from(list(CODES)))
    largest = min(int(np.iinfo(CODES[code]).max), VOCABULARY - 1)
    tokens = st.integers(0, largest) | st.just(largest)
    sequences = st.lists(st.lists(tokens, max_size=4), min_size=1, max_size=3)
    return draw(st.lists(sequences, min_size=1, max_size=4)), code


DATASETS = datasets()


def encode(documents, code):
    """Encodes a dataset from the format's description, without our writer."""
    sequences = [sequence for document in documents for sequence in document]
    stored = [struct.pack(f"<{len(x)}{CODES[code]}", *x) for x in sequences]
    offsets = [0, *itertools.accumulate(map(len, stored))][:-1]
    borders = [0, *itertools.accumulate(map(len, documents))]
    n, d = len(sequences), len(borders)
    numbers = (1, code, n, d, *map(len, sequences), *offsets, *borders)
    index = b"MMIDIDX\0\0" + struct.pack(f"<QBQQ{n}i{n}q{d}q", *numbers)
    return sequences, {".bin": b"".join(stored), ".idx": index}


def read(files):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexed, "_CHUNK", 4)  # These small indexes then span several chunks.
        for suffix, raw in files.items():
            Path(folder, f"a{suffix}").write_bytes(raw)
        open_corpus(find_sources([Path(folder)]), None, vocab_size=VOCABULARY)
        dataset = indexed.IndexedDataset(Path(folder, "a"))
        return [x.tolist() for x in sequences_of(dataset)]


@seeded(100)
@given(DATASETS)
def test_a_whole_dataset_gives_its_sequences(dataset):
    sequences, files = encode(*dataset)
    assert read(files) == sequences


@seeded(100)
@given(DATASETS, st.sampled_from([".bin", ".idx"]), st.data())
def test_a_file_of_another_length_is_named(dataset, suffix, data):
    _, files = encode(*dataset)
    raw = files[suffix]
    size = data.draw(st.integers(0, len(raw) + 24).filter(lambda size: size != len(raw)))
    with pytest.raises(ValueError, match=rf"/a\{suffix}"):
        read(files | {suffix: raw.ljust(size, b"\0")[:size]})


@seeded(200)
@given(DATASETS, st.data())
def test_a_wrong_magic_version_length_or_offset_is_named(dataset, data):
    sequences, files = encode(*dataset)
    index = bytearray(files[".idx"])
    place = data.draw(st.integers(0, 16) | st.integers(HEADER, HEADER + 12 * len(sequences) - 1))
    index[place] ^= data.draw(st.integers(1, 255))
    with pytest.raises(ValueError, match=r"a\.idx"):
        read(files | {".idx": index})


@seeded(50)
@given(DATASETS, st.data())
def test_a_negative_length_is_named_though_the_offsets_agree(dataset, data):
    documents, code = dataset
    sequences, files = encode([*documents, [[]]], code)
    count, index = len(sequences), bytearray(files[".idx"])
    lengths = np.frombuffer(index, "<i4", count, HEADER)
    place = data.draw(st.integers(0, count - 2))
    moved = lengths[place] + data.draw(st.integers(1, 3))
    lengths[place : place + 2] += np.array([-moved, moved])
    offsets = np.frombuffer(index, "<i8", count, HEADER + 4 * count)
    offsets[place + 1] -= moved * struct.calcsize(CODES[code])
    with pytest.raises(ValueError, match=r"a\.idx is damaged"):
        read(files | {".idx": index})


@seeded(100)
@given(DATASETS, st.data())
def test_a_document_out_of_order_is_named(dataset, data):
    sequences, files = encode(*dataset)
    index = bytearray(files[".idx"])
    borders = np.frombuffer(index, "<i8", offset=HEADER + 12 * len(sequences))
    place = data.draw(st.integers(0, len(borders) - 1))
    lowest, highest = [0, *borders, len(sequences)][place : place + 3 : 2]
    distance = data.draw(st.integers(1, 2**40))
    borders[place] = data.draw(st.sampled_from([lowest - distance, highest + distance]))
    with pytest.raises(ValueError, match=r"a\.idx is damaged: its documents"):
        read(files | {".idx": index})


@seeded(400)
@given(DATASETS, st.data())
def test_damage_anywhere_is_named_or_changes_no_token(dataset, data):
    sequences, files = encode(*dataset)
    index = np.frombuffer(files[".idx"], np.uint8).copy()
    start = data.draw(st.sampled_from(range(len(index))))
    extremes = st.sampled_from([b"\xff" * 8, b"\xff" * 7 + b"\x7f", b"\0" * 7 + b"\x80"])
    noise = data.draw(st.binary(min_size=1, max_size=8) | extremes)[: len(index) - start]
    index[start : start + len(noise)] = list(noise)
    try:
        found = read(files | {".idx": index.tobytes()})
    except ValueError as error:
        found = sequences if "a.idx" in str(error) else error
    assert found == sequences
