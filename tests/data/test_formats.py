"""Every file format gives the same records, names a faulty one, and keeps within the limits."""

import bz2
import csv
import gzip
import json
import lzma
import random
import sys
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pytest

from commands import run
from helpers import sequences_of
from jaxmp.data import indexed, records
from jaxmp.data.formats import json_records
from jaxmp.data.text import text_blocks
from jaxmp.utils.extras import MissingExtraError
from record_files import as_parquet, as_table, encoded, read

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PAIRS = [
    ("007", "NA"),
    ("1e5", "null"),
    ('He said, "é; 語"', " two\n\nlines\t😀 "),
    ("code", "def f():\n\treturn 1\n"),
    ("prompt", '[{"json": "stays text"}]'),
]
RECORDS = [{"id": n, "prompt": a, "completion": b} for n, (a, b) in enumerate(PAIRS)]
TEXTS = [text for pair in PAIRS for text in pair]
HEADER = ("prompt", "completion")
PACKERS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "bz2": bz2.compress}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
@pytest.mark.parametrize("name", ["a.{}", "A.{}", "shard"])
def test_each_format_named_or_in_a_folder(tmp_path, suffix, name):
    path = tmp_path / name.format(suffix.upper() if name[0] == "A" else suffix)
    assert read(path, encoded(RECORDS, suffix)) == read(tmp_path) == (TEXTS, [])


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
@pytest.mark.parametrize("packing", PACKERS)
def test_each_packing_in_several_streams(tmp_path, suffix, packing):
    raw, pack = encoded(RECORDS, suffix), PACKERS[packing]
    content = pack(raw[:50]) + pack(b"") + pack(raw[50:])
    assert read(tmp_path / f"a.{suffix}.{packing}", content) == read(tmp_path) == (TEXTS, [])


@pytest.mark.parametrize("packing", ["zst", "xz", "bz2"])
def test_text_of_many_blocks_is_unpacked_whole(tmp_path, packing):
    text = random.Random(0).randbytes(2**17).hex()  # It ends exactly where a block does.
    assert read(tmp_path / "a", PACKERS[packing](text.encode()) * 3)[0] == [text * 3]


def test_what_other_packers_put_between_streams(tmp_path):
    padded = lzma.compress(b"a") + bytes(4) + lzma.compress(b"b") + bytes(4)
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0abcd"
    assert read(tmp_path / "a", padded)[0] == ["ab"]
    assert read(tmp_path / "a", (skippable + zstd.compress(b"a")) * 2)[0] == ["aa"]
    for text in ("BZh9 is text", "PAR1 is a gene"):
        assert read(tmp_path / "a", text)[0] == [text]


@pytest.mark.parametrize("packing", PACKERS)
def test_a_damaged_later_stream_is_never_dropped(tmp_path, packing):
    stream = PACKERS[packing](b"some text\n" * 9)
    for second in (stream[:-3], b"?" + stream[1:]):
        (tmp_path / "a").write_bytes(stream + second)
        with pytest.raises(ValueError, match=r"a is not text .* cut short or damaged"):
            read(tmp_path)


@pytest.mark.parametrize("packing", ["zst", "xz", "bz2"])
def test_a_bomb_is_refused_in_little_memory(tmp_path, packing):
    (path := tmp_path / "a").write_bytes(PACKERS[packing](b"\n" * 2**20 + b"\n") * 4096)
    tracemalloc.start()
    with pytest.raises(ValueError, match="a unpacks to more than 200 times its size"):
        sum(map(len, text_blocks(path)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize(
    "kind", [pa.binary(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())], ids=str
)
def test_each_of_parquets_types_for_text(tmp_path, kind):
    table = pa.table({"image": [b"\xff"] * len(TEXTS), "text": pa.array(TEXTS, kind)})
    assert read(tmp_path / "a.parquet", as_parquet(table)) == (TEXTS, [])


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "compression": "zstd"}])
def test_a_parquet_bomb_is_refused(tmp_path, options):
    column = pa.chunked_array([pa.array(["a " * 2**15] * 16)] * 40)
    with pytest.raises(ValueError, match=r"a\.parquet unpacks to more than 200 times its size"):
        read(tmp_path / "a.parquet", as_parquet(pa.table({"text": column}), **options))


@pytest.mark.parametrize(
    ("suffix", "place"),
    [("json", r"record 2 \(line 5\)"), ("csv", "row 3"), ("tsv", "row 3"), ("parquet", "row 2")],
)
def test_the_limit_on_a_record_holds_in_each_format(tmp_path, monkeypatch, suffix, place):
    path, text = tmp_path / f"a.{suffix}", "a line\n" * 100_000
    content = encoded([{"text": "a"}, {"text": text}], suffix)
    assert read(path, content)[0] == ["a", text]
    monkeypatch.setattr(records, "MOST_CHARACTERS", 2**18)
    with pytest.raises(ValueError, match=f"a.{suffix}, {place} is longer than 262,144 characters"):
        read(path)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_table_as_spreadsheets_save_it(tmp_path, separator, encoding, quoting):
    rows = [("", "", "", ""), ("", " Prompt", "COMPLETION ", "")]
    for pair in PAIRS:
        rows += [("", *pair, ""), ("", "", "", ""), ()]
    text = as_table(rows, delimiter=separator, quoting=quoting)
    for name, start in (("a.csv", ""), ("a.csv", f"sep={separator}\r\n"), ("a.txt", "")):
        assert read(tmp_path / name, (start + text).encode(encoding)) == (TEXTS, [])


@pytest.mark.parametrize(
    "title", ["Conversations", "Text,\n,", 'Our "data", May 5\nBy,me', '"a" b']
)
def test_a_title_above_the_header_is_left_out_with_a_remark(tmp_path, title):
    found, [remark] = read(tmp_path / "a.csv", f"{title}\n{as_table([HEADER, *PAIRS])}")
    assert found == TEXTS
    assert remark.endswith(f"above a header, such as {tmp_path}/a.csv, row 1")


@pytest.mark.parametrize(
    ("content", "expected", "remark"),
    [
        ('text\na, b; c\n"d\ne"\ntext', ["a, b; c", "d\ne", "text"], ""),
        ('id, prompt, completion\n1, "a,\nb, c", d', ["a,\nb, c", "d"], ""),
        ('prompt, completion\na,"b, c"\nd, e', ["a", "b, c", "d", "e"], ""),
        ("prompt, completion\na,b\nc, d", ["a", "b", "c", " d"], ""),
        ("text,n\na,1\n\ufefftext,n\nb,2", ["a", "b"], "1 row(s) that repeat a header"),
        ("Text\ntext,n\na,1\nb,2", ["a", "b"], "1 row(s) above a header"),
        ("text,\na,b,\nc,", ["a", "c"], "beyond the last named column in 1 row(s)"),
        ("text,n\na\nb,2,,", ["a", "b"], "1 row(s) that lack their last cells"),
        ('text\tn\n"a" b\t1\n"c\t2\nd"\t3', ['"a" b', '"c', 'd"'], "quotes as text in 3 row(s)"),
        ('text\tn\n"a" b\t1\n"c"\t2\nd\t3', ['"a" b', '"c"', "d"], "quotes as text in 2 row(s)"),
        ('text\tn\n"a\t1\nb\t2', ['"a', "b"], "quotes as text in 1 row(s)"),
        ('n\ttext\n1\t"a\n\tb"', ["a\n\tb"], "join lines that could be rows too"),
    ],
)
def test_tables_that_programs_and_hands_wrote(tmp_path, content, expected, remark):
    found, remarks = read(tmp_path / "a.csv", content)
    assert found == expected
    assert [remark in x for x in remarks] == [True] * bool(remark)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "sentence\tlabel\na\t1", "line 1 has the columns ['sentence', 'label']"),
        ("a.csv", "word;kind\nbook;text\nred;colour", "has the columns ['word', 'kind']"),
        ("a.csv", "Title\npromt,completion\na,b", 'Did you mean "prompt" for "promt"?'),
        ("a.csv", "some prose", "starts with the column ['some prose']"),
        ("a.csv", 'text,n\n"a\nb",1\n\nc,d,2', "a.csv, row 4 (line 5) has 3 cell(s)"),
        ("a.csv", "input,output\na,b\nc", "a.csv, row 3 has 1 cell(s), but the header has 2"),
        ("a.csv", 'text,n\na,1\n"b,2\nc,3', "a.csv, row 3 has a quote that is not closed"),
        ("a.csv", "text,text\na,a\nb,c", 'a.csv, row 3: "text" is given twice'),
        ("a.csv", b"text\ncaf\xe9", "a.csv, line 2: the byte 0xe9"),
        ("a.xlsx", b"PK\3\4\0\0", "a.xlsx is a workbook. Save its sheet as CSV"),
        ("a.json", '[{"text": "a"},\n {"text": 4}]', 'a.json, record 2 (line 2): "text" is 4'),
        ("a.json", '[{"text": "a"},\n {"text":\n b}]', "JSON: Expecting value, line 3"),
        ("a.json", '[{"text": "a"},\n {"text": "b', "record 2 (line 2) is not valid JSON"),
        ("a.json", '[{"text": "a"}\n', 'line 2 needs a "," or a "]" after a record, but the file'),
        ("a.json", '[{"text": "a"}, "b"]', "line 1 needs an object for record 2"),
        ("a.json", '[{"text": "\\ud83d b"}]', "half of a surrogate pair"),
        ("a.json", '[{"text": "a", "text": "b"}]', '"text" is given twice'),
        ("a.json", '[{"n": ' + "[" * 100 + "]" * 100 + "}]", "beyond 100 levels"),
        ("a.json", '[{"n": ' + "[" * 10**5, "beyond 100 levels"),
        ("a.json", '[{"n": ' + "1" * 5000 + "}]", "more than 4,300 digits"),
        ("a.json", '[{"role": "user", "content": "a"}]', "That is one message"),
        ("a.parquet", encoded([{"body": "a"}], "parquet"), "a.parquet has the columns ['body']"),
        ("a.parquet", encoded([{"text": "a"}] * 2 + [{}], "parquet"), 'row 3: "text" is null'),
        ("a.parquet", encoded(RECORDS, "parquet")[:-9], "a.parquet cannot be read as Parquet"),
        ("a.parquet", encoded([{"text": b"\xff"}], "parquet"), 'row 1: "text" is binary data'),
        ("a.parquet", "version 1\noid sha256:0\n", "a Git LFS pointer"),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) else "",
)
def test_a_fault_is_named_with_its_file_and_row(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=name) as error:
        read(tmp_path / name, content)
    assert message in str(error.value)


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
def test_a_table_under_another_name_is_never_prose_in_silence(tmp_path, separator):
    rows = [("Title",), ("sentence", "mood"), *PAIRS, ("ragged",)]
    found, [remark] = read(tmp_path / "a.txt", as_table(rows, delimiter=separator))
    assert len(found) == 1
    assert f"look like tables, such as {tmp_path}/a.txt" in remark
    assert read(tmp_path, text_field="sentence")[0] == [*TEXTS[::2], "ragged"]


@pytest.mark.parametrize(
    "text", ["text\nis a word\n", "Rain, rain\ngo away, come\nagain, now\n", "[1] A note\n", "f(\n"]
)
def test_prose_stays_prose(tmp_path, text):
    assert read(tmp_path / "a.txt", text) == ([text], [])


def test_a_table_in_markdown_is_part_of_its_page(tmp_path):
    page = "# Help\n\n| Question | Answer |\n|:--|---|\n| a | b |\n| c | d |\n"
    assert read(tmp_path / "a.md", page) == ([page], [])


def test_json_values_wherever_blocks_end():
    objects = [{"text": 'é😀"]}', "n": [-1.5e10, True, None, float("-inf")]}, {"text": "b"}]
    text = f"{json.dumps(objects, indent=1)}\n[]\n{json.dumps(objects[0], indent=1)}"
    expected = [(*x.values(),) for x in (*objects, objects[0])]
    for size in range(1, len(text)):
        blocks = (text[start : start + size] for start in range(0, len(text), size))
        found = list(json_records.read_values(Path("a"), blocks))
        assert [x.values for x in found] == expected
        assert found[1].where == "a, record 2 (line 11)"


@pytest.mark.parametrize(
    ("module", "content"),
    [(zstd.__name__, zstd.compress(b"a")), ("pyarrow", encoded(RECORDS, "parquet"))],
    ids=["zstd", "parquet"],
)
def test_a_missing_library_is_named(tmp_path, monkeypatch, module, content):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=f"needs {module}. Install jaxmp's hf extra"):
        read(tmp_path / "a", content)


def test_the_command_reads_named_columns(tmp_path):
    (tmp_path / "a").write_bytes(encoded([{"en": "one", "fr": "un", "text": "x"}], "parquet"))
    assert run(f"prepare {tmp_path}/a --input-field EN --output-field fr --out {tmp_path}/b") == 0
    assert [x.tobytes() for x in sequences_of(indexed.IndexedDataset(tmp_path / "b"))] == [
        b"one",
        b"un",
    ]
