"""Labelled records read the same from every format, and a bad one is named with its row."""

import re

import pytest
from rich.console import Console

from jaxmp.cli.settings import parse_train
from jaxmp.data import framing, labels
from jaxmp.data.labelled import read_labelled
from jaxmp.data.labelled_fields import FieldNames
from jaxmp.data.prompts import read_prompts
from jaxmp.data.records import Reading
from jaxmp.data.remarks import Remarks
from jaxmp.data.sources import find_sources
from jaxmp.data.tokenizer import ByteTokenizer
from jaxmp.tasks.registry import open_tasks
from record_files import encoded

BYTES = ByteTokenizer()


def read(path, content, known=(), *, with_labels=True, **named):
    """Returns each record's prompt and label, and the records."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)

    def frame(texts):
        template = "<{text}>" if len(texts[0]) == 1 else "<{second}|{text}>"
        return framing.in_template(BYTES, template, (None, None), texts)

    label_set = labels.LabelSet(known) if with_labels else None
    arguments = BYTES, frame, FieldNames(**named), label_set, Console(quiet=True)
    found = read_labelled(find_sources([path]), *arguments)
    texts = [
        bytes(x for part in found.parts(n) for x in part).decode() for n in range(found.records)
    ]
    names = [found.labels[n] if with_labels else None for n in found.classes]
    return list(zip(texts, names, strict=True)), found


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_every_format_gives_the_same_records(tmp_path, suffix):
    records = [{"id": n, "Sentence": f'é,"{n}"\n{{text}}', "Category": n} for n in (10, 9, 10)]
    found, all_records = read(tmp_path / f"a.{suffix}", encoded(records, suffix))
    assert found == [(f'<é,"{n}"\n{{text}}>', str(n)) for n in (10, 9, 10)]
    assert all_records.labels == ("9", "10")


@pytest.mark.parametrize(
    ("name", "content", "named", "expected"),
    [
        ("a.csv", "My export\n\nlabel;text\r\n007;a\r\n;\r\n1.10;b", {}, ["<a>007", "<b>1.10"]),
        ("a.csv", "text,label\na,NA\nb,None", {}, ["<a>NA", "<b>None"]),
        ("a.jsonl", '{"text":"a","label":1.0}\n{"text":"","label":true}', {}, ["<a>1", "<>true"]),
        ("a.tsv", "premise\thypothesis\tlabel\na\tb\tc", {}, ["<b|a>c"]),
        ("a.csv", "text,label,x,y\na,b,c,d", {"second_text": "x", "label": "y"}, ["<c|a>d"]),
        (
            "a.csv",
            "text,label\na,1\nb,1.0\nc,\u00e9\nd,e\u0301\ne,\u00e9",
            {},
            ["<a>1", "<b>1", "<c>é", "<d>é", "<e>é"],
        ),
        ("a.jsonl", '{"text":null,"label":"x"}', {}, ["<>x"]),
        ("a.csv", "input,output\na,b", {}, ["<a>b"]),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, named, expected):
    assert [*map("".join, read(tmp_path / name, content, **named)[0])] == expected


def test_labels_that_differ_in_case_or_spaces_are_one_and_are_reported(tmp_path):
    content = "text,label\na,Top up\nb,top up\nc,top up\nd, top  up\ne,other"
    found, records = read(tmp_path / "a.csv", content)
    assert [label for _, label in found] == ["top up"] * 4 + ["other"]
    [remark] = records.remarks
    assert remark.startswith("Merged 2 label(s) with others from which they differ only in case")
    assert remark.endswith("a.csv, row 2) as 'top up'")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,x\nb, ", r'a.csv, row 3: "label" is empty'),
        ("a.jsonl", '{"text":"a","label":null}', r'a.jsonl, line 1: "label" is empty'),
        ("a.jsonl", '{"text":"a","label":NaN}', r'"label" is empty'),
        ("a.jsonl", '{"text":"a","label":["x"]}', "is a list. Give each record one label"),
        ("a.jsonl", '{"text":"a","label":"x"}\n{"text":"b"}', "line 2 has the fields"),
        ("a.csv", "text,lable\na,x", 'Did you mean "label" for "lable"'),
        ("a.csv", "body,kind\na,x", "with --text-field and --label-field"),
        ("a.csv", "text,label\na,x\nb,yes", r"row 3 has the label 'yes', which is none of"),
        ("a.csv", "text,label\na," + "x" * 1001, "the limit for a label"),
        ("a.csv", "text,label\n", "There is no record"),
        ("a.txt", "Some prose.\n", "Name the field that holds the text and the label"),
        (
            "a.jsonl",
            '{"text":"a","label":"x"}\n{"text":"a","text_pair":"b","label":"x"}',
            "line 1 has 1 text.*line 2 has 2",
        ),
    ],
)
def test_a_bad_record_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name, content, known=("x", "z"))


def test_one_class_and_too_many_are_refused(tmp_path, monkeypatch):
    (data := tmp_path / "a.csv").write_text("text,label\na,yes\nb,Yes\nc,yes")
    config = parse_train(f"bert-tiny --task classify --data {data}".split())
    with pytest.raises(
        ValueError, match=r"a.csv, row 2 on, every record has the label 'yes'.*Merged"
    ):
        open_tasks(config)
    monkeypatch.setattr(labels, "MOST_LABELS", 1)
    with pytest.raises(ValueError, match="row 3 has a label beyond the limit of 1"):
        open_tasks(config)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "text,label\na,\n,x\nb,y"), ("a.json", '[{"text":"a"},{"text":""},{"text":"b"}]')],
)
def test_a_prediction_needs_no_label_and_keeps_an_empty_text(tmp_path, name, content):
    found, _ = read(tmp_path / name, content, with_labels=False)
    assert [text for text, _ in found] == ["<a>", "<>", "<b>"]


@pytest.mark.parametrize(("name", "content"), [("a.csv", 'text\na\n""\nb'), ("a.txt", "a\nb\n\n")])
def test_a_row_that_gets_no_prediction_is_reported(tmp_path, name, content):
    found, records = read(tmp_path / name, content, with_labels=False)
    assert len(found) == 2
    assert re.match(r"Left out 1 empty row\(s\).*(row|line) 3$", records.remarks[-1])


@pytest.mark.parametrize(
    ("first", "second", "kept"), [(9, 2, (5, 2)), (9, 9, (3, 4)), (9, 5, (4, 3)), (9, 0, (7, 0))]
)
def test_the_longer_text_is_cut_first_and_the_prompt_keeps_its_end(first, second, kept):
    parts = framing.cut_to(["[", "a" * first, "|", "b" * second, "]"], 10)
    assert "".join(parts) == f"[{'a' * kept[0]}|{'b' * kept[1]}]"


def test_a_prompt_is_a_record_with_or_without_its_answer(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    records = [
        {"instruction": "Do", "input": "x", "output": "y"},
        {"instruction": "Do", "input": "x"},
    ]
    records += [{"messages": turns * 2}, {"messages": turns[:1]}, {"question": "q", "answer": None}]
    (path := tmp_path / "a.jsonl").write_bytes(encoded(records, "jsonl"))
    prompts = read_prompts(find_sources([path]), Reading(), Remarks())
    assert [(getattr(x.given, "messages", x.given), x.answer) for x in prompts] == [
        ("Do\n\nx", "y"),
        ("Do\n\nx", None),
        ([*turns, turns[0]], "b"),
        (turns[:1], None),
        ("q", None),
    ]
