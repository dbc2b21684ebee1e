import gzip
import json

import pytest

from helpers import PEERS
from jaxmp import load_tokenizer
from jaxmp.data.corpus import open_corpus
from jaxmp.data.records import Reading
from jaxmp.data.sources import find_sources
from jaxmp.data.text import without_line_marks

TEXT = "naïve\n\n日本語\n"


def load_corpus(paths, tokenizer="bytes", exclude=None, **options):
    return open_corpus(find_sources(paths, exclude=exclude), load_tokenizer(tokenizer), **options)


def bytes_of(corpus):
    return bytes(corpus[:].tolist())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "a").write_text(TEXT, encoding, newline=newline)
    assert bytes_of(load_corpus([tmp_path / "a"])) == TEXT.encode()


def test_folders_are_read_in_name_order(tmp_path):
    files = {
        "b.txt": "b",
        "a.md": "a\n",
        "sub/c": "c",
        ".git/d": "d",
        ".e": "e",
        "run/f": "f",
        "g": "\0",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    corpus = load_corpus([tmp_path], exclude=tmp_path / "run")
    assert bytes_of(corpus) == b"a\nb\nc\n"
    assert corpus.remarks == [f"Left out 1 binary file(s), such as {tmp_path / 'g'}"]


def test_the_folders_of_runs_are_left_out(tmp_path):
    names = ["a/old/run.json", "a/old/metrics.jsonl", "b/run.json", "b/checkpoints/1/x"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"step": 1}')
    remark = f"Left out 2 run folder(s), such as {tmp_path / 'b'}"
    with pytest.raises(ValueError, match=r"no text in .* Left out 2 run folder"):
        load_corpus([tmp_path])
    (tmp_path / "a/run.json").write_text("not ours")
    corpus = load_corpus([tmp_path])
    assert (bytes_of(corpus), corpus.remarks) == (b"not ours\n", [remark])


def test_joined_files_lose_their_marks_wherever_blocks_end(tmp_path):
    joined, clean = "\ufeffa\n\ufeff\ufeffb\ufeffc\n\ufeff", "a\nb\ufeffc\n"
    (tmp_path / "a").write_text(joined, "utf-8")
    assert bytes_of(load_corpus([tmp_path])).decode() == clean
    for size in range(1, len(joined)):
        blocks = [joined[start : start + size] for start in range(0, len(joined), size)]
        assert "".join(without_line_marks(blocks)) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ok\ncaf\xe9\n", "a, line 2: the byte 0xe9"),
        (b"\x1f\x8b\0", "a is not text"),
        (b"", "no text"),
        (b"a\0", "a is not text"),
        pytest.param(b"ok\n" * 2**17 + b"\xff", "a, line 131073: the byte 0xff", id="late"),
        pytest.param(gzip.compress(b"ok" * 99)[:-9], "cut short", id="gzip"),
    ],
)
def test_what_is_not_text_is_named(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_corpus([tmp_path / "a"])


@pytest.mark.parametrize(
    "name", ["a.jsonl", "A.JSONL.gz", "a.json", "a.json.gz", "a.ndjson", "a.1"]
)
def test_each_record_is_a_document(tmp_path, name):
    lines = '\ufeff{"text": "caf\\u00e9\u2028"}\r\n\r\n{"text": ""}\n {"id": 2, "text": "b\\n"}'
    pack = gzip.compress if name.endswith(".gz") else bytes
    (tmp_path / name).write_bytes(pack(lines.encode()))
    for path in (tmp_path, tmp_path / name):
        corpus = load_corpus([path])
        assert bytes_of(corpus).decode() == "café\u2028\nb\n"
        assert corpus.remarks == ["Left out 1 empty record(s)"]


def test_another_field_and_a_folders_other_json(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "no", "body": "yes"}')
    (tmp_path / "b.json").write_text('{"name": "x"}')
    assert bytes_of(load_corpus([tmp_path], reading=Reading("body"))) == b'yes\n{"name": "x"}\n'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "is not valid JSON"),
        pytest.param("[" * 10**5, "cannot be read", id="deep"),
        ('["a"]', "is not a JSON object"),
        ('{"body": "a"}', r"has the fields \['body'\].*--text-field"),
        ('{"text": null}', '"text" is null'),
        ('{"text": "\\ud800"}', "half of a surrogate pair"),
        ('{"input": "a", "output": 4}', '"output" is 4'),
        ('{"input": "a", "output": "b"}', "line 1 is plain text"),
    ],
)
def test_a_bad_record_is_named_with_its_line(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n\n' + line)
    with pytest.raises(ValueError, match=f"a.jsonl, line 3.*{message}"):
        load_corpus([tmp_path])


def test_what_may_be_a_mistake_in_a_folder_is_said(tmp_path):
    (tmp_path / "README.md").write_text("About")
    (tmp_path / "a.json").write_text('{"body": "a"}\n{"body": "b"}')
    with pytest.raises(ValueError, match="--text-field"):
        load_corpus([tmp_path])
    [remark] = load_corpus([tmp_path], reading=Reading("body")).remarks
    assert remark == f"Read 1 file(s) as plain text, such as {tmp_path / 'README.md'}"


def test_an_instruction_goes_before_the_input(tmp_path):
    records = [{"instruction": "Add", "input": given, "output": "3"} for given in ("1 2", "")]
    records.append({"instruction": "Wait", "output": ""})
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    corpus = load_corpus([tmp_path])
    assert [bytes_of(corpus.pair(n)[0]) for n in range(3)] == [b"Add\n\n1 2", b"Add", b"Wait"]
    assert corpus.remarks == ["Kept 1 pair(s) with an empty input or output"]


def test_a_file_that_is_named_twice_is_refused(tmp_path):
    (tmp_path / "a").write_text("a")
    with pytest.raises(ValueError, match="twice, so validation would overlap"):
        load_corpus([tmp_path, tmp_path / "a"])


def test_a_long_text_gets_the_tokens_that_it_would_get_whole(tmp_path):
    from tokenizers import Tokenizer

    text = (PEERS.parent / "text.txt").read_text() * 1000 + "語語語\n\n" * 20_000 + "  end  "
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": text}))
    whole = Tokenizer.from_file(str(PEERS / "tokenizer/tokenizer.json")).encode(text).ids
    assert load_corpus([tmp_path], PEERS / "tokenizer")[:].tolist() == [*whole, 0] * 2
