"""A chat template gives transformers' ids, and the loss falls on the assistant's turns."""

import datetime
import itertools
import json
from unittest import mock

import pytest

from jaxmp import load_tokenizer
from jaxmp.data.conversation import Conversation
from jaxmp.data.remarks import Remarks
from jaxmp.data.tokenizer import NoTokenizerError, chat, sandbox
from tokenizer_folders import CHATS, lay_out

TODAY = datetime.date.fromisoformat(CHATS["today"])
TEMPLATES, CONVERSATIONS = CHATS["templates"], CHATS["conversations"]
PLAIN = CONVERSATIONS["plain"]
CALL = '{"name": "sum", "arguments": {"b": "<é>", "a": 1}}'
TURNS = {
    **dict.fromkeys(("chatml", "qwen2", "qwen3", "named", "marked"), lambda x: x + "<|im_end|>"),
    "llama3": lambda x: x.strip() + "<|eot|>",
    "llama2": lambda x: f" {x.strip()} </s>",
    "mistral": lambda x: f" {x.strip()}</s>",
    "gemma": lambda x: x.strip() + "<end_of_turn>",
    "zephyr": lambda x: x + "</s>",
    "collected": lambda x: x + "<|eot|>",
}
"""For each template, this gives the text that is trained for an answer."""
CALLS = {
    "llama3": CALL + "<|eom|>",
    "mistral": f"[CALLS] {CALL}</s>",
    **dict.fromkeys(("qwen2", "named"), f"<tool_call>{CALL}</tool_call><|im_end|>"),
}


def encode(tokenizer, messages, tools=None):
    conversation = Conversation(messages, "a.jsonl, line 7", tools)
    return tokenizer.chat_template.encode([conversation], TODAY)[0]


def trained_texts(tokenizer, messages, tools=None):
    """Decodes each run of trained tokens, after another token so that its first space stays."""
    ids, trained = encode(tokenizer, messages, tools)
    runs = itertools.groupby(zip(ids.tolist(), trained, strict=True), lambda pair: pair[1])
    lead = tokenizer.encode("x")
    return [tokenizer.decode(lead + [x for x, _ in run])[1:] for is_in, run in runs if is_in]


def with_source(source, tokenizer=None):
    return (tokenizer or load_tokenizer("bytes")).with_template_setting(source, "mine")


def expected_texts(name, key):
    answers = [x["content"] for x in CONVERSATIONS[key] if x["role"] == "assistant"]
    if name == "qwen3" and key == "thinks":
        answers = ["c", "<think>\ne\n</think>\n\nf"]
    elif name == "qwen3" and CONVERSATIONS[key][-1]["role"] == "assistant":
        answers[-1] = "<think>\n\n</think>\n\n" + answers[-1]
    texts = [CALLS[name] if x is None else TURNS[name](x) for x in answers]
    if name in ("mistral", "zephyr") and key == "special":  # They mark a space after each token.
        texts[0] = texts[0].replace("</s>b<|im_end|>\n<|eot|>c", "</s> b<|im_end|> \n<|eot|> c")
    if name == "marked" and key == "blanks":  # One token holds the unmarked space and the next.
        texts[0] = " " + texts[0]
    return texts


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_transformers_and_the_assistants_turns_are_trained(tmp_path, name):
    tokenizer = load_tokenizer(lay_out(tmp_path, TEMPLATES[name]))
    for key, ids in TEMPLATES[name]["ids"].items():
        messages, tools = CONVERSATIONS[key], CHATS["tools"] if key == "tools" else None
        if ids is None:
            with pytest.raises(ValueError, match=r"a\.jsonl, line 7: It has no system role\. Fix"):
                encode(tokenizer, messages)
            continue
        assert encode(tokenizer, messages, tools)[0].tolist() == list(map(int, ids.split())), key
        assert trained_texts(tokenizer, messages, tools) == expected_texts(name, key), key
    template = tokenizer.chat_template
    assert template.end_tokens == (tokenizer.encode(TURNS[name](""))[-1],)
    assert template.end_text is None
    with mock.patch.object(chat, "datetime", **{"date.today.return_value": TODAY}):
        assert template.prompt(PLAIN[:3]) == list(map(int, TEMPLATES[name]["prompt"].split()))


def test_a_turn_of_weight_0_is_read_but_not_trained(tmp_path):
    tokenizer = load_tokenizer(lay_out(tmp_path, TEMPLATES["chatml"]))
    messages = [PLAIN[0], PLAIN[1] | {"weight": 0}, PLAIN[2], PLAIN[3] | {"weight": 1}]
    assert trained_texts(tokenizer, messages) == ["here<|im_end|>"]
    assert encode(tokenizer, messages)[0].tolist() == encode(tokenizer, PLAIN)[0].tolist()


def test_a_default_system_message_before_an_opening_answer_is_not_trained(tmp_path):
    tokenizer = load_tokenizer(lay_out(tmp_path, TEMPLATES["chatml"]))
    assert trained_texts(tokenizer, PLAIN[3:]) == ["here<|im_end|>"]


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"collected"}))
def test_a_conversation_is_rendered_once(tmp_path, name):
    tokenizer = load_tokenizer(lay_out(tmp_path, TEMPLATES[name]))
    encode(tokenizer, PLAIN)
    original = sandbox.Template.render
    with mock.patch.object(sandbox.Template, "render", autospec=True, side_effect=original) as spy:
        assert len(trained_texts(tokenizer, PLAIN * 100)) == 200
    assert spy.call_count == 1


EACH = "{%% for m in messages %%}%s{%% endfor %%}"


@pytest.mark.parametrize(
    ("source", "last_turn", "end", "prompt"),
    [
        (EACH % "{{ m.role }}: {{ m.content }} END\n", " here END", "END", "END\nassistant:"),
        (EACH % "[{{ m.role }}]{{ m.content }}\n\n", "here\n\n", "\n\n", "\n\n[assistant]"),
        (EACH % "\n[{{ m.role }}]{{ m.content }}", "here", None, "cat[assistant]"),
    ],
)
def test_a_template_with_no_end_token_or_generation_prompt(source, last_turn, end, prompt):
    tokenizer = with_source(source)
    template = tokenizer.chat_template
    assert trained_texts(tokenizer, PLAIN)[1:] == [last_turn]
    assert (template.end_tokens, template.end_text) == ((), end)
    assert tokenizer.decode(template.prompt(PLAIN[:1])).endswith(prompt)
    assert template.answer(last_turn + ("more" if end else "")) == "here"


def test_an_end_token_after_the_loop_is_trained(tmp_path):
    source = EACH % "[{{ m.role }}]{{ m.content }}" + "{{ eos_token }}"
    tokenizer = with_source(source, load_tokenizer(lay_out(tmp_path, TEMPLATES["chatml"])))
    assert trained_texts(tokenizer, PLAIN) == [PLAIN[1]["content"], "here<|endoftext|>"]
    assert tokenizer.chat_template.end_tokens == (0,)


def test_a_header_that_swallows_blanks_is_not_trained(tmp_path):
    added = {"900": {"content": "<|assistant|>", "special": True, "rstrip": True}}
    tokenizer = load_tokenizer(lay_out(tmp_path, TEMPLATES["zephyr"], added_tokens_decoder=added))
    assert trained_texts(tokenizer, CONVERSATIONS["blanks"][:2]) == [" the cat </s>"]


LONG_LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLES = "{%% set n = namespace(x='ab') %%}{%% for _ in range(60) %%}{%% set n.x = %s %%}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (LONG_LOOP, "runs for over"),
        ("{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) and '' }}{% endmacro %}{{ f(50) }}", "runs"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for a in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "text of over"),
        (
            "{% set x %}{% for a in range(99999) %}0123456789abcdef{% endfor %}{% endset %}",
            "text of",
        ),
        ("{{ 'a' * 10 ** 12 }}", "text of over"),
        ("{{ 10 ** (10 ** 12) }}", "number of over"),
        ("{{ 'a' | center(999999999999) }}", "text of over"),
        ("{{ 'a'.ljust(999999999999) }}", "text of over"),
        ("{{ '%999999999999s' % 'a' }}", "text of over"),
        ("{{ '{:>999999999999}'.format('a') }}", "text of over"),
        ("{{ ('a' * 999999).replace('a', 'a' * 999999) }}", "text of over"),
        ("{{ range(99999) | join('a' * 999999) }}", "text of over"),
        (DOUBLES % "n.x ~ n.x" + "{% endfor %}", "text of over"),
        (DOUBLES % "n.x + n.x" + "{% endfor %}", "text of over"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(__html__=1) }}", "cannot have the attribute"),
        ("{% include 'other' %}", "no loader"),
        ("{{ messages }}{% if %}", "not valid Jinja in line 1"),
        ("{{ messages[0].content }}", "does not write the assistant's text"),
        (EACH % "{{ m.content if m.content != 'here' }}", "message 4, the assistant's, is not f"),
        ([{"name": "rag", "template": "a"}], "has the chat templates rag, and no default"),
        ([1], "must be a text, or a list"),
    ],
)
def test_a_faulty_template_is_an_error_that_names_the_record(monkeypatch, source, cause):
    monkeypatch.setattr(sandbox, "_SECONDS", 0.05 if cause.startswith("runs") else 60)
    with pytest.raises(ValueError, match=cause) as caught:
        encode(with_source(source), PLAIN)
    assert all(x in str(caught.value) for x in ("a.jsonl, line 7", "mine", "--chat-template"))


def test_a_long_conversation_is_no_runaway():
    messages = [PLAIN[0] | {"content": "a" * 1_100_000}, PLAIN[3]]
    tokenizer = with_source(EACH % "{{ m.content | trim + '.' }}")
    assert tokenizer.decode(tokenizer.chat_template.prompt(messages)[-7:]) == "a.here."


def test_a_template_is_named_by_a_file_a_folder_or_a_name(tmp_path):
    base = load_tokenizer(lay_out(tmp_path / "base", "byte-level, GPT2Tokenizer"))
    folder = lay_out(tmp_path / "other", TEMPLATES["zephyr"])
    source = (folder / "chat_template.jinja").read_text()
    (tmp_path / "saved.JINJA").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    for name in (folder, folder / "chat_template.jinja", tmp_path / "saved.JINJA"):
        changed = base.with_chat_template(name)
        assert trained_texts(changed, PLAIN[2:]) == ["here<|endoftext|>"]
        assert (changed.identity, changed.size) == (base.identity, base.size)
    assert base.chat_template is None
    assert "--chat-template" in str(base.no_chat_template())

    base.with_chat_template("ChatML").save(tmp_path)
    template = (saved := load_tokenizer(tmp_path)).chat_template
    assert (template.end_tokens, template.end_text) == ((), "<|im_end|>")
    expected = "<|im_start|>user\nthe cat<|im_end|>\n<|im_start|>assistant\n"
    assert saved.decode(template.prompt(PLAIN[:1])) == expected

    several = load_tokenizer(lay_out(tmp_path / "several", TEMPLATES["named"]))
    assert "<tool_call>" in several.with_chat_template("tool_use").chat_template.source
    for name, cause in (("base", "No chat template is found"), ("a.jinja", "There is no file")):
        with pytest.raises((ValueError, FileNotFoundError), match=f"{cause}.*--chat-template"):
            base.with_chat_template(tmp_path / name)


@pytest.mark.parametrize("case", CHATS["starts"].values(), ids=CHATS["starts"])
def test_a_text_starts_with_the_bos_that_transformers_adds(tmp_path, case):
    original = load_tokenizer(lay_out(tmp_path / "base", case))
    original.fit("decoder").save(tmp_path)
    for tokenizer in (original, load_tokenizer(tmp_path)):
        start = [] if tokenizer.document_start is None else [tokenizer.document_start]
        assert start + tokenizer.encode("the cat") == case["ids"]
    assert original.fit("encoder-decoder").document_start is None


def test_a_sentencepiece_model_alone_is_refused_by_name(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Llama"}))
    with pytest.raises(NoTokenizerError, match=r"only SentencePiece's tokenizer\.model"):
        load_tokenizer(tmp_path)


WRITES_ALL = (
    "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}"
    "{{ m.content | tojson }}{% for x in m.tool_calls %}{{ x.function.name }}"
    "{{ x.function.arguments }}{% endfor %}<end>{% endfor %}"
)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", None),
        ("{{ m.reasoning_content }}", "{{ m.reasoning_content if loop.last }}", None),
        ("{{ tools | tojson }}", "", "drops the tools that"),
        ("in messages", "in messages if m.role != 'system'", "drops the system messages"),
        ("in messages", "in messages if m.role != 'tool'", "drops the tools' results"),
        ("in m.tool_calls", "in []", "drops the tool calls"),
        ("{{ m.reasoning_content }}{{ m.content", "{{ m.content.split('</think>')[-1]", "all rea"),
        ("x.function.arguments", "x.function.arguments | tojson", "quotes again"),
    ],
)
def test_what_a_template_drops_or_quotes_again_is_remarked_on(old, new, expected):
    call = {"function": {"name": "sum", "arguments": '{"a": "é"}'}}
    messages = [
        {"role": "system", "content": 'Say "hi".'},
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "<think>b</think>c", "tool_calls": [call]},
        {"role": "tool", "content": "d"},
        {"role": "assistant", "content": "e", "reasoning_content": "f"},
    ]
    template, remarks = with_source(WRITES_ALL.replace(old, new)).chat_template, Remarks()
    template.encode([Conversation(messages, "line 7", CHATS["tools"])], TODAY, remarks)
    assert [expected in x for x in remarks.sentences()] == ([True] if expected else [])
