"""A record's fields become the text, the pair or the conversation that its publisher meant."""

import json
import lzma

import pytest

from record_files import encoded, read

FORMATS = ["jsonl", "json", "csv", "parquet"]
SYSTEM, USER, ANSWER = (
    {"role": role, "content": role[0]} for role in ("system", "user", "assistant")
)
CHAT = [USER, ANSWER]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CALLER = {"role": "assistant", "content": "", "tool_calls": [CALL]}


def read_records(tmp_path, records, suffix="jsonl", **reading):
    return read(tmp_path / f"a.{suffix}", encoded(records, suffix), **reading)


def lettered(keys):
    """Each field's value is its first letter, or null if its name ends in "?"."""
    return {key.rstrip("?"): None if "?" in key else key[0] for key in keys.split()}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("instruction input? output", ["i", "o"]),
        ("response context instruction category", ["i\n\nc", "r"]),
        ("instruction context? response", ["i", "r"]),
        ("prompt completion instruction", ["i\n\np", "c"]),
        ("Question Answer", ["Q", "A"]),
        ("question context answer", ["c\n\nq", "a"]),
        ("system_prompt question response", ["s\n\nq", "r"]),
        ("problem solution", ["p", "s"]),
        ("source target", ["s", "t"]),
        ("text source", ["t"]),
    ],
)
def test_pairs_as_people_publish_them(tmp_path, suffix, keys, expected):
    assert read_records(tmp_path, [lettered(keys)], suffix) == (expected, [])


@pytest.mark.parametrize(
    ("keys", "reading", "expected", "left_out"),
    [
        ("text label", {}, ["t"], ["label"]),
        ("text input output", {}, ["t"], ["input", "output"]),
        ("question choices answer", {}, ["q", "a"], ["choices"]),
        ("instruction output prompt", {}, ["i", "o"], ["prompt"]),
        ("text instruction output", {"output_field": "output"}, ["i", "o"], ["text"]),
        ("text category", {"output_field": "category"}, ["t", "c"], []),
        ("en response context", {"input_field": "EN"}, ["e", "r"], ["context"]),
        ("input output", {"input_field": "output", "output_field": "input"}, ["o", "i"], []),
        ("prompt system", {"output_field": "system"}, ["p", "s"], []),
    ],
)
def test_named_fields_and_what_is_left_out(tmp_path, keys, reading, expected, left_out):
    found, remarks = read_records(tmp_path, [lettered(keys)] * 2, **reading)
    assert found == expected * 2
    assert [x.partition(". ")[0] for x in remarks] == [
        f'Left out the field "{name}", first in {tmp_path}/a.jsonl, line 1' for name in left_out
    ]


def test_a_label_that_only_a_later_record_has_is_remarked_on(tmp_path):
    records = [{"text": "a", "label": None}, {"text": "b", "label": 0}]
    assert "a.parquet, row 2" in read_records(tmp_path, records, "parquet")[1][0]


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ({"input_field": "englsh", "output_field": "fr"}, "englsh. Did you mean english?"),
        ({"input_field": "english"}, "Name its output too, with --output-field"),
        ({"input_field": "fr", "output_field": "fr"}, "both name fr"),
        ({"text_field": "fr", "output_field": "english"}, "Give one or the others"),
    ],
)
def test_field_flags_that_do_not_fit(tmp_path, reading, message):
    with pytest.raises(ValueError, match=message):
        read_records(tmp_path, [lettered("english fr")], "csv", **reading)


def test_field_flags_are_not_ignored_on_plain_text(tmp_path):
    with pytest.raises(ValueError, match=r"a\.txt is plain text"):
        read(tmp_path / "a.txt", "Prose", input_field="a", output_field="b")


def shared(*roles):
    return [{"from": role, "value": letter} for role, letter in zip(roles, "sua", strict=True)]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, *CHAT]},
        {"Conversations": shared("system", "human", "gpt")},
        {"conversation": shared("System", "USER", "chatgpt")},
        {"prompt": [SYSTEM, USER], "completion": [ANSWER]},
        {"system": "s", "messages": CHAT},
        {"system": "s", "messages": [SYSTEM, *CHAT]},
        {"prompt": "u", "text": "rendered", "messages": [SYSTEM, *CHAT]},
        {"messages": json.dumps([SYSTEM, *CHAT])},
        {
            "messages": [x | {"content": [{"type": "text", "text": x["content"]}]} for x in CHAT],
            "system": "s",
        },
    ],
    ids=lambda record: "-".join(record),
)
def test_conversations_as_people_publish_them(tmp_path, suffix, record):
    reading = {"pairs_as_conversations": "text" in record}
    [found], _ = read_records(tmp_path, [record], suffix, **reading)
    assert (found.messages, found.tools) == ([SYSTEM, *CHAT], None)
    assert read(tmp_path, **reading)[0] == [found]


@pytest.mark.parametrize("suffix", FORMATS)
def test_tools_and_weights_pass_through_without_parquets_nulls(tmp_path, suffix):
    other_call = {"type": "function", "function": {"name": "neg", "arguments": {"b": 2}}}
    result = {"role": "tool", "content": "1", "name": "add"}
    messages = [USER, CALLER, result, CALLER | {"tool_calls": [other_call]}, ANSWER | {"weight": 0}]
    tools = [{"name": "add", "description": "Adds."}, {"name": "neg"}]
    records = [{"messages": messages, "tools": tools}, {"messages": CHAT}]
    found, remarks = read_records(tmp_path, records, suffix)
    assert [(x.messages, x.tools) for x in found] == [(messages, tools), (CHAT, None)]
    assert remarks == []


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (CALLER | {"content": None}, CALLER),
        ({"from": "function_call", "value": json.dumps(CALL["function"])}, CALLER),
        (ANSWER | {"tool_calls": [], "weight": None}, ANSWER),
        (ANSWER | {"train": False}, ANSWER | {"train": False, "weight": 0}),
        (ANSWER | {"content": [{"type": "text", "text": "a"}, "b"]}, ANSWER | {"content": "ab"}),
    ],
)
def test_other_spellings_of_a_message(tmp_path, given, expected):
    [found], _ = read_records(tmp_path, [{"messages": [USER, given, ANSWER]}])
    assert found.messages == [USER, expected, ANSWER]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_named_field_may_hold_messages(tmp_path, suffix):
    record = {"chosen": CHAT, "rejected": [USER], "prompt": "u"}
    [found], _ = read_records(tmp_path, [record], suffix, text_field="chosen")
    assert found.messages == CHAT


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_pairs_join_conversations_only_with_a_template(tmp_path, suffix):
    records = [{"messages": CHAT}, {"system": "s", "prompt": "u", "completion": "a"}]
    found, _ = read_records(tmp_path, records, suffix, pairs_as_conversations=True)
    assert [x.messages for x in found] == [CHAT, [SYSTEM, *CHAT]]
    with pytest.raises(ValueError, match=r"1 is a conversation, but .* 2 is an input with an"):
        read(tmp_path)


def test_messages_that_pandas_wrote_in_cells_do_not_pass_for_text(tmp_path):
    with pytest.raises(ValueError, match=r'row 2: "prompt" is not valid JSON.*json\.dumps'):
        read_records(tmp_path, [{"prompt": str([USER]), "completion": str([ANSWER])}], "csv")


def test_one_cell_of_messages_stays_text_with_a_remark(tmp_path):
    found, [remark] = read_records(tmp_path, [{"input": json.dumps(CHAT), "output": "o"}], "csv")
    assert found == [json.dumps(CHAT), "o"]
    assert "list of messages as text in 1 row(s)" in remark


@pytest.mark.parametrize(
    ("prompt", "chosen"),
    [("u", [SYSTEM, *CHAT]), ([SYSTEM, USER], CHAT), ([SYSTEM, USER], [SYSTEM, *CHAT])],
)
def test_a_preferred_answer_that_repeats_its_prompt(tmp_path, prompt, chosen):
    records = [{"prompt": prompt, "chosen": chosen, "rejected": [USER]}]
    [found], _ = read_records(tmp_path, records, output_field="chosen")
    assert found.messages == [SYSTEM, *CHAT]
    with pytest.raises(ValueError, match="give --output-field chosen"):
        read(tmp_path)


def test_openais_older_functions_are_tools(tmp_path):
    [found], _ = read_records(tmp_path, [{"messages": CHAT, "functions": [{"name": "add"}]}])
    assert found.tools == [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize(
    "other", [{"context": ["c"]}, {"system": 1}, {"tools": "saw"}, {"conversation": ["a", "b"]}]
)
def test_a_pair_survives_other_uses_of_a_known_name(tmp_path, other):
    records = [{"input": "u", "output": "a"} | other]
    [found], [remark] = read_records(tmp_path, records, pairs_as_conversations=True)
    assert (found.messages, found.tools) == (CHAT, None)
    assert f'Left out the field "{next(iter(other))}"' in remark


def test_without_a_template_a_pair_wins_over_messages(tmp_path):
    assert read_records(tmp_path, [lettered("input output") | {"messages": CHAT}])[0] == ["i", "o"]


def test_a_field_that_only_shares_the_name_is_no_conversation(tmp_path):
    assert read_records(tmp_path, [{"text": "a", "messages": 3}], pairs_as_conversations=True)[
        0
    ] == ["a"]


def test_text_wins_over_messages_if_it_is_named_or_there_is_no_template(tmp_path):
    both, chat = [{"text": "a", "messages": CHAT}], {"pairs_as_conversations": True}
    assert read_records(tmp_path, both, **chat)[0][0].messages == CHAT
    assert read_records(tmp_path, both, text_field="text", **chat)[0] == ["a"]
    found, [remark] = read_records(tmp_path, both)
    assert found == ["a"]
    assert 'Left out the field "messages"' in remark
    assert read_records(tmp_path, [lettered("input output")], text_field="text")[0] == ["i", "o"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": "hello"}, '"messages" is a string. Make it a list'),
        ({"messages": str(CHAT)}, "Write the list with `json.dumps`"),
        ({"messages": [USER, "a"]}, 'message 2 of "messages" is a string'),
        ({"messages": [USER, {"role": "assistant"}]}, 'has no "content" or "value"'),
        ({"messages": [{"content": "a"}]}, 'has no "role" or "from"'),
        ({"messages": [USER | {"role": "asistant"}]}, "has the role 'asistant'"),
        ({"messages": [USER | {"from": "gpt"}]}, '"role" is given twice'),
        ({"messages": [USER | {"content": 4}]}, '"content" is 4'),
        ({"messages": [USER | {"content": "\ud800"}]}, "half of a surrogate pair"),
        ({"messages": [USER | {"content": [{"type": "image"}]}]}, "part of the type 'image'"),
        ({"messages": [ANSWER | {"weight": 0.5}]}, '"weight" is 0.5'),
        ({"messages": [SYSTEM, *CHAT], "system": "other"}, "another system message"),
        ({"messages": CHAT, "tools": 3}, '"tools" is 3'),
        ({"text": "a"}, "is plain text"),
    ],
)
def test_a_bad_conversation_is_named(tmp_path, record, message):
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2") as error:
        read_records(tmp_path, [{"messages": CHAT}, record])
    assert message in str(error.value)


def test_empty_conversations_and_answers_are_counted(tmp_path):
    chats = [CHAT, [], [USER, ANSWER | {"content": ""}]]
    found, remarks = read_records(tmp_path, [{"messages": x} for x in chats])
    where = f"such as {tmp_path}/a.jsonl, line"
    assert [x.where[-1] for x in found] == ["1", "3"]
    assert remarks == [
        "Left out 1 empty record(s)",
        f"Kept 1 conversation(s) with an empty answer, {where} 3",
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [  # The first release gave these answers. None stands for the file's own text.
        ("a.csv", "prompt,completion\na,b\n", None),
        ("a.json", '[\n {"text": "a"}\n]', None),
        ("a.json", '{"messages": [{"role": "user", "content": "a"}]}', None),
        ("a.jsonl.xz", "not packed\n", None),
        ("shard", '{"question": "a", "answer": "b"}', None),
        ("a.xz", lzma.compress(b"a"), []),
        ("a.parquet", encoded([{"text": "a"}], "parquet"), []),
        ("a.jsonl", '{"instruction": "i", "prompt": "p", "completion": "c"}', ["p", "c"]),
        ("a.jsonl", '{"system": "s", "context": "c", "input": "i", "output": "o"}', ["i", "o"]),
        ("a.jsonl", '{"instruction": "a", "input": "b", "output": "c"}', ["a\n\nb", "c"]),
        ("a.jsonl", '{" text": "t", "input": "i", "output": "o"}', ["i", "o"]),
        ("a.jsonl", json.dumps({"text": "t", "messages": CHAT}), ["t"]),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) else "",
)
def test_a_released_run_reads_a_folder_as_it_began(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    found, _ = read(tmp_path, as_released=True, pairs_as_conversations=True)
    assert found == ([content] if expected is None else expected)
