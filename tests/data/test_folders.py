"""A folder's file is judged by what lies beside it: prose, JSON Lines, or only other tables."""

import lzma

import pytest

from record_files import encoded, read

PAIR = [{"question": "q", "answer": "a"}]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.csv", "x,y\n1,2\n"),
        ("b.TSV", "x\n"),
        ("b.csv", "question,answer\nq,a\n"),
        ("b.csv", "text,n\na,1,ragged\n"),
        ("b.json", '{\n "source": "src",\n "target": "es5"\n}'),
        ("b.json", '[{"source": 1, "target": 2}]'),
        ("b.map", '{"query": "q"}'),
    ],
)
def test_among_prose_tables_and_json_stay_text_with_a_remark(tmp_path, name, content):
    fill(tmp_path, {"c.py": "code", name: content})
    found, [remark] = read(tmp_path)
    assert found == [content, "code"]
    assert "as plain text" in remark
    assert str(tmp_path / name) in remark


@pytest.mark.parametrize("other", [{"a.txt": "t"}, {"a.jsonl": '{"text": "t"}'}])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.csv", b"PK\3\4\0\0"),
        ("b.parquet", encoded([{"x": 1}], "parquet")),
        ("b.xz", lzma.compress(b"caf\xe9 noir")),
        ("b.arrow", b"\xff\xff\0\0\1"),
        ("b.json.gz", POINTER),
    ],
    ids=lambda x: x[:9] if isinstance(x, str) else "",
)
def test_an_unreadable_file_is_an_error_unless_it_lies_among_text(tmp_path, other, name, content):
    fill(tmp_path, {name: content, "README.md": "About"})
    with pytest.raises(ValueError, match=name):
        read(tmp_path)
    fill(tmp_path, other)
    found, remarks = read(tmp_path)
    assert found == ["About", "t"]
    assert remarks[0].startswith("Left out 1 ")
    assert str(tmp_path / name) in remarks[0]
    with pytest.raises(ValueError, match=name):
        read(tmp_path / name)


@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
def test_records_beside_a_script_are_read_if_they_dwarf_it(tmp_path, suffix):
    fill(tmp_path, {"a.py": "code", f"b.{suffix}": encoded(PAIR * 200, suffix)})
    remark = f"Left out 1 file(s) beside the records, such as {tmp_path}/a.py"
    assert read(tmp_path) == (["q", "a"] * 200, [remark])
    fill(tmp_path, {"a.py": "code" * 99})
    found, [remark] = read(tmp_path)
    assert found[0] == "code" * 99
    assert f"b.{suffix}" in remark


def test_unknown_columns_are_an_error_in_a_folder_of_tables(tmp_path):
    fill(tmp_path, {"LICENSE": "Free", "a.csv": "text\nt", "b.csv": "x,y\n1,2\n"})
    with pytest.raises(ValueError, match=r"b\.csv, line 1 has the columns"):
        read(tmp_path)
    fill(tmp_path, {"LICENSE": "A longer text"})
    assert read(tmp_path)[0] == ["A longer text", "t", "x,y\n1,2\n"]
    fill(tmp_path, {"LICENSE": "Free", "c.jsonl": '{"text": "u"}'})
    assert read(tmp_path)[0] == ["Free", "t", "x,y\n1,2\n", "u"]


def test_among_prose_json_lines_packed_text_and_named_columns_are_read(tmp_path):
    files = {"a.txt": "a", "b": '{"text": "b"}', "c.xz": lzma.compress(b"c"), "d.csv": "text\nd"}
    fill(tmp_path, files)
    found, remarks = read(tmp_path, text_field="text")
    assert found == ["a", "b", "c", "d"]
    assert remarks[0] == f"Unpacked 1 file(s) among the others, such as {tmp_path}/c.xz"
    assert read(tmp_path)[0] == ["a", "b", "c", "text\nd"]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("reading", [{}, {"output_field": "answer"}])
def test_a_cloned_dataset(tmp_path, suffix, reading):
    notes = dict.fromkeys(("LICENSE", "README.md", "dataset_infos.json", "z/README.md"), "{}")
    splits = {f"data/{x}-00000.{suffix}": encoded(PAIR, suffix) for x in ("test", "train")}
    fill(tmp_path, notes | splits)
    found, (split, left_out) = read(tmp_path, **reading)
    assert found == ["q", "a"] * 2
    assert split.startswith("Read 1 file(s) of a test or validation split")
    assert left_out == f"Left out 4 file(s) beside the records, such as {tmp_path}/LICENSE"
