"""The commands read corpora and model folders as people save them."""

# ruff: noqa: RUF001

import gzip
import json
import os
import resource
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
import tokenizers

from commands import FIXTURES, run
from helpers import PEERS, sequences_of
from jaxmp import load_tokenizer
from jaxmp.data import corpus as corpora
from jaxmp.data import indexed
from jaxmp.data.sources import find_sources
from jaxmp.utils import hub, json_text

TEXT = "naïve\n\nПривет, 日本語 😀\nمی\u200cخواهم\n"
FILES = {  # Each file has its content and the sequences that it gives.
    "a.txt": (TEXT, [TEXT]),
    "a.jsonl": ('\n{"text": "é 語"}\n \n\n{"n": 1e-4, "text": "б"}\n', ["é 語\n", "б\n"]),
    "pairs": ('{"input": "é", "output": "語"}\n\n{"output": "b", "input": "a"}', [*"é語ab"]),
}


@pytest.fixture
def prepare(tmp_path, capsys):
    """Runs `jaxmp prepare` on a file or its folder. Returns the sequences or the error."""
    (folder := tmp_path / "in").mkdir()

    def command(name, content, *flags, in_folder=False):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        for file in tmp_path.glob("out.*"):
            file.unlink()
        if run(f"prepare {folder if in_folder else folder / name} --out {tmp_path}/out", *flags):
            return capsys.readouterr().err
        dataset = indexed.IndexedDataset(tmp_path / "out")
        return [x.tobytes().decode() for x in sequences_of(dataset)]

    return command


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_any_marked_encoding_and_line_end_plain_or_gzipped(prepare, name, encoding):
    text, expected = FILES[name]
    for newline in ("\n", "\r\n", "\r"):
        raw = ("\ufeff" + text.replace("\n", newline)).encode(encoding)
        assert prepare(name, raw) == prepare(f"{name.upper()}.GZ", gzip.compress(raw)) == expected


@pytest.mark.parametrize("text", [TEXT, FILES["a.jsonl"][0], "日本語\n", "Привет"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_with_no_mark_is_refused_even_in_a_folder(prepare, text, encoding):
    prepare("other", "fine")
    error = prepare("a", text.encode(encoding), in_folder=True)
    assert f"a, line 1: this looks like {encoding[:6].upper()} with no byte-order mark" in error


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"a\rb\r\xe9\r", "a, line 3: the byte 0xe9 is not valid UTF-8"),
        (b"a\rb\r\0\0\0", "zero byte, in line 3"),
        ("\ufeff上上\n".encode("utf-16-le") + b"\0\xd8a\0", "a, line 2: the byte 0x00"),
        ("\ufeffa\nb".encode("utf-16-be")[:-1], "a, line 2: the byte 0x00 is not valid UTF-16-BE"),
    ],
)
def test_lines_are_counted_in_any_encoding(prepare, raw, message):
    assert message in prepare("a", raw)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ('{"Text": "a"}\n{"TEXT": "b"}', ["a\n", "b\n"]),
        ('{"Text": "title", "text": "a"}', ["a\n"]),
        ('{"output": "c", "input": "b", "Instruction": "a"}', ["a\n\nb", "c"]),
        ('{"Completion": "b", "Prompt": "a"}', ["a", "b"]),
        ('\ufeff{"text": "a"}\n\ufeff{"text": "b"}', ["a\n", "b\n"]),
        ('{"text": "a", "text": "a", "n": 1, "n": NaN}', ["a\n"]),
        ('{"text": "a", "n": ' + "[" * 99 + "]" * 99 + "}", ["a\n"]),
        ('{"text": "\\\\\\"' + "[" * 999 + '"}', ['\\"' + "[" * 999 + "\n"]),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) else "",
)
def test_records_as_people_write_them(prepare, lines, expected):
    assert prepare("shard", lines) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"txet": "a"}', 'Did you mean "text" for "txet"?'),
        ('{"input": "a", "ouput": "b"}', 'Did you mean "output" for "ouput"?'),
        ('{"text": "a", "text": "b"}', '"text" is given twice'),
        ('{"Text": "a", "TEXT": "b"}', '"Text" is given twice'),
        ('{"text": {"a": "b"}}', '"text" is an object'),
        ('{"text": "a", "n": 0,5}', "is not valid JSON"),
        ("```json", "column 1, near '```json'"),
        ('[{"text": "a"}]', "starts a JSON array"),
        ('[\n {"text": "a"}\n]', "starts a JSON array"),
        ('{"text": "a", "n": ' + "[" * 100 + "]" * 100 + "}", "beyond 100 levels of nesting"),
        ('{"text": "a", "n": ' + "1" * 5000 + "}", "more than 4,300 digits"),
    ],
    ids=lambda x: x[:30],
)
def test_a_bad_record_is_named(prepare, line, message):
    error = prepare("a.jsonl", '{"text": "a"}\r\r' + line)
    assert "a.jsonl, line 3" in error
    assert message in error


def test_a_misspelt_text_field_gets_a_suggestion(prepare):
    error = prepare("a.jsonl", '{"id": 1, "body": "a"}', "--text-field", "bdy")
    assert "lacks the --text-field bdy. Did you mean body?" in error


@pytest.mark.parametrize(
    ("name", "content", "remark"),
    [
        ("a.jsonl", '{"instrution": "a", "input": "b", "output": "c"}', 'mean "instruction" for'),
        ("shard", '{"txet": "a"}', "Read 1 file(s) as plain text"),
        ("a.json", '[\n {\n  "name": "a"}]', "Read 1 file(s) as plain text"),
    ],
)
def test_what_is_read_but_may_be_a_mistake_is_said(prepare, capsys, name, content, remark):
    assert isinstance(prepare(name, content, in_folder=True), list)
    assert remark in capsys.readouterr().out


def test_a_binary_json_lines_file_is_not_passed_over(prepare):
    prepare("a.jsonl", '{"text": "a"}')
    assert "b.jsonl is not text" in prepare("b.jsonl", b"\0" * 99, in_folder=True)


@pytest.mark.parametrize(
    ("name", "message", "most_bytes"),
    [
        ("a.jsonl", "a.jsonl, line 2 is longer than 67,108,864 characters", 2**27),
        ("a.jsonl.gz", "a.jsonl.gz unpacks to more than 200 times its size", 2**26),
        ("a.txt.gz", "a.txt.gz unpacks to more than 200 times its size", 2**24),
    ],
)
def test_a_huge_record_and_a_gzip_bomb_are_not_read_whole(
    tmp_path, capsys, name, message, most_bytes
):
    path, start, part = tmp_path / name, b'\n{"text": "' * (".jsonl" in name), b"a " * 2**19
    with path.open("wb") as file:
        if name.endswith(".gz"):  # It unpacks to 4 GiB.
            file.write(gzip.compress(start) + gzip.compress(part) * 4096)
        else:
            file.writelines([start, *[part] * 65])
            file.truncate(2**32)
    tracemalloc.start()
    status = run(f"prepare {path} --out {tmp_path}/out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    assert status == 2
    assert message in capsys.readouterr().err
    assert peak < most_bytes
    assert not list(tmp_path.iterdir())


def write_dataset(prefix, tokens, vocabulary):
    with indexed.Writer(prefix, vocabulary) as writer:
        writer.add(tokens)
        writer.end_sequence()
        writer.end_document()
        writer.finish()


@pytest.fixture
def refusal(tmp_path_factory, capsys):
    def train(data):
        out = tmp_path_factory.mktemp("runs") / "run"
        assert run(f"train --config {FIXTURES}/tiny.yaml --data {data} --out {out}") == 2
        assert not out.exists()
        return capsys.readouterr().err

    return train


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\xef\xbb\xbf", "There is no text in {}. Left out 1 empty file(s)"),
        ("a.jsonl", b'\n{"text": ""}\n', "There is no text in {}. Left out 1 empty record(s)"),
        ("a.txt", b"short", "The corpus {} has 6 tokens, but these sequences need at least 18"),
        ("a.jsonl", b'{"input": "a", "output": "b"}', "{} has one pair"),
    ],
)
def test_an_empty_or_short_corpus_is_named(tmp_path, refusal, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message.format(tmp_path / name) in refusal(tmp_path / name)


@pytest.mark.parametrize("bad", [256, -1])
def test_one_bad_token_between_the_sampled_chunks_is_found(tmp_path, refusal, monkeypatch, bad):
    tokens = np.ones(2**23, np.int32)
    tokens[5000] = bad
    write_dataset(tmp_path / "a", tokens, 2**17)
    message = (
        f"a.bin holds the token id {bad}, but the vocabulary has 256 ids. It is at position 5,000"
    )
    assert message in refusal(tmp_path / "a")
    # A larger corpus is checked as it is read.
    monkeypatch.setattr(corpora, "_MOST_BYTES_CHECKED", 2**24)
    corpus = corpora.open_corpus(find_sources([tmp_path]), None, vocab_size=256)
    with pytest.raises(ValueError, match=message):
        corpus[4990:5010]


@pytest.mark.parametrize(
    ("suffix", "size", "message"),
    [
        (".bin", 99, "b.bin, of 99 bytes, is not the file that b.idx describes. That has 100, so"),
        (
            ".idx",
            40,
            "b.idx has 40 bytes, but an index of 1 text sequences has 62. It is truncated",
        ),
        (".idx", 3, "b.idx is not a Megatron index"),
        (".idx", None, "b.bin needs b.idx beside it"),
        (".jaxmp.json", 9, "b.jaxmp.json is damaged"),
    ],
)
def test_a_truncated_shard_in_a_folder_is_named(tmp_path, refusal, suffix, size, message):
    for name in "ab":
        write_dataset(tmp_path / name, np.arange(1, 101), 256)
    path = tmp_path / f"b{suffix}"
    os.truncate(path, size) if size else path.unlink()
    assert message in refusal(tmp_path)


def test_more_shards_than_the_usual_limit_on_open_files(tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = len(os.listdir("/proc/self/fd")) + 50
    for number in range(count):
        write_dataset(tmp_path / f"{number:04}", np.array([number]), 2**16)
    sources = find_sources(sorted(tmp_path.glob("*.idx")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        corpus = corpora.open_corpus(sources, None, vocab_size=count)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert corpus[:].tolist() == list(range(count))
    assert corpus.name == f"{tmp_path}/0000.idx and {count - 1} other paths"
    monkeypatch.setattr(resource, "getrlimit", lambda _: (count, count))
    with pytest.raises(OSError, match=f"{2 * count:,} files to keep open.*ulimit -n"):
        corpora.open_corpus(sources, None, vocab_size=count)


def test_a_file_that_is_cut_during_a_run_is_named(tmp_path):
    write_dataset(tmp_path / "a", np.ones(10**5), 256)
    corpus = corpora.open_corpus(find_sources([tmp_path]), None, vocab_size=256)
    os.truncate(tmp_path / "a.bin", 10)
    with pytest.raises(OSError, match=r"a\.bin was cut short while it was in use"):
        corpus[-9:]


@pytest.mark.parametrize("change", [{"tokenizer": {"name": "a"}}, {"pairs": "no"}, {"pairs": True}])
def test_notes_that_do_not_fit_are_named(tmp_path, change):
    write_dataset(tmp_path / "a", np.ones(9), 256)
    (tmp_path / "a.jaxmp.json").write_text(json.dumps({"format_version": 1} | change))
    with pytest.raises(ValueError, match=r"a\.(jaxmp\.json|idx) is damaged"):
        corpora.open_corpus(find_sources([tmp_path]), load_tokenizer("Bytes"))


@pytest.mark.parametrize("name", ["", "A", "A.BIN", "A.IDX"])
def test_a_dataset_in_capitals(tmp_path, name):
    for suffix in (".bin", ".idx"):
        shutil.copy(PEERS / f"megatron-uint16{suffix}", tmp_path / f"A{suffix.upper()}")
    corpus = corpora.open_corpus(find_sources([tmp_path / name]), None, vocab_size=6)
    assert (corpus[:].tolist(), corpus.remarks) == ([1, 2, 3, 4, 5], [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_model_folder_that_an_editor_saved(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{"é": 1e-5,\n"n": 2, "n": 2}', encoding, newline="\r\n")
    assert hub.Repository(tmp_path).settings("config.json") == {"é": 1e-5, "n": 2}
    (tmp_path / "vocab.txt").write_text("a\n[UNK]\n[CLS]\n[SEP]\n##b\n", encoding, newline="\r\n")
    assert load_tokenizer(tmp_path).encode("ab") == [0, 4]
    clean = PEERS / "tokenizer/tokenizer.json"
    (tmp_path / clean.name).write_text(clean.read_text("utf-8"), encoding)
    expected = tokenizers.Tokenizer.from_file(str(clean)).encode(TEXT).ids
    assert load_tokenizer(tmp_path).encode(TEXT) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\r"b": 2,\r}', "line 3"),
        (
            '{"a": 1,\n"b": 2,\n"a": 3}',
            'gives "a" two values in one object. Keep one: see line(s) 1, 3',
        ),
        pytest.param('{\n"a": ' + "[" * 10**5, "beyond 100 levels of nesting: line 2", id="deep"),
        pytest.param(None, "is larger than 16 MiB", id="large"),
    ],
)
def test_a_bad_config_json_is_named(tmp_path, capsys, text, message):
    (path := tmp_path / "config.json").write_text(text or "{}")
    os.truncate(path, len(text) if text else 2**32)
    assert run(f"train --init-from {tmp_path} --out {tmp_path}/run") == 2
    error = capsys.readouterr().err
    assert str(path) in error
    assert message in error


def test_the_python_that_reads_a_record_does_not_grow_with_its_brackets():
    def lines_run(lists):
        text, events = (
            '{"a": "]\\\\", "b": "\\"' + "[" * 200 + '", "c": [' + "[]," * lists + "0]}",
            [],
        )

        def trace(frame, event, _):
            events.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            found = json_text.parse(text, json.JSONDecoder())
        finally:
            sys.settrace(before)
        assert found == json.loads(text)
        return len(events)

    assert lines_run(1000) >= lines_run(10_000)
