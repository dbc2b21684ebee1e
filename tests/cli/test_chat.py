"""`generate` prompts a model as it was trained, and stops where it learned to."""

import io
import json
import shutil

import numpy as np
import pytest

import jaxmp
from commands import run, tiny_run, train
from jaxmp.checkpoint import tokenizer_copy
from jaxmp.cli.settings import parse_train
from jaxmp.models import generation
from jaxmp.tasks.registry import open_tasks
from tiny_models import make_model
from tokenizer_folders import CHATS, lay_out

TEMPLATES = CHATS["templates"]
PLAIN = CHATS["conversations"]["plain"]
PAIR = '{"input": "?", "output": "yes"}\n'
TERSE = """\
{% for m in messages %}{{ m.role[0] }}:{{ m.content }}END{% endfor %}
{{- 'a:' if add_generation_prompt }}"""


def write_model(folder, family, case, **settings):
    size = jaxmp.load_tokenizer(lay_out(folder.with_name("tokenizer"), case, **settings)).size
    model = make_model(family=family, vocab_size=size, sequence_length=1024, max_positions=1024)
    jaxmp.save_pretrained(model, folder)
    return lay_out(folder, case, **settings)


@pytest.fixture
def script(monkeypatch):
    """Replaces the compiled loop by one that writes the given texts, and notes what it is asked."""
    asked = []

    def play(tokenizer, *texts):
        waiting = iter(texts)

        def fake(_model, ids, mask, _key, count, _sampler, ends, _sequence):
            asked.extend(
                (row[seen].tolist(), count, ends) for row, seen in zip(ids, mask, strict=True)
            )
            rows = [tokenizer.encode(next(waiting)) for _ in ids]
            return list(map(np.array, rows)), list(map(len, rows)), True

        monkeypatch.setattr(generation, "_run", fake)
        return asked

    return play


def test_a_conversation_goes_on_over_standard_input(tmp_path, script, monkeypatch, capsys):
    folder = write_model(tmp_path / "model", "llama", TEMPLATES["chatml"])
    tokenizer = jaxmp.load_tokenizer(folder)
    asked = script(tokenizer, PLAIN[1]["content"] + "<|im_end|>", "here and", "no<|im_end|>")
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\r\n\nit"))
    assert run(f"generate {folder}") == 0
    shown = capsys.readouterr()
    assert shown.out == PLAIN[1]["content"] + "\nhere and\n"
    assert shown.err.count("cut short") == 1
    expected = list(map(int, TEMPLATES["chatml"]["prompt"].split()))
    assert asked[1] == (expected, 512, (tokenizer.id_of("<|im_end|>"), tokenizer.end))

    assert run(f"generate {folder} --prompt a --system rules") == 0
    assert capsys.readouterr().out == "no\n"
    assert tokenizer.decode(asked[2][0]).startswith("<|im_start|>system\nrules<|im_end|>")


@pytest.mark.parametrize(
    ("family", "flags", "prompt", "shown"),
    [
        ("llama", "", "<s>[INST] the [/INST]", "cat"),
        ("llama", "--no-chat", "<s>the", "the cat "),
        ("llama", "--chat-template none", "<s>the", "the cat "),
        ("gpt", "", "<s>the", "the cat "),
        ("gpt", "--chat", "<s>[INST] the [/INST]", "cat"),
        (
            "gpt",
            "--chat-template chatml",
            "<|im_start|>user\nthe<|im_end|>\n<|im_start|>assistant\n",
            "cat ",
        ),
    ],
)
def test_which_prompt_a_model_gets(tmp_path, script, capsys, family, flags, prompt, shown):
    folder = write_model(tmp_path / "model", family, TEMPLATES["llama2"])
    tokenizer = jaxmp.load_tokenizer(folder)
    asked = script(tokenizer, "cat </s>")
    assert run(f"generate {folder} --prompt the {flags}") == 0
    expected = [1, *tokenizer.encode("the")] if prompt == "<s>the" else tokenizer.encode(prompt)
    assert (asked[0][0], capsys.readouterr().out) == (expected, shown + "\n")


@pytest.mark.parametrize("chats", [False, True])
def test_an_export_is_prompted_as_its_run_is(tmp_path, chats):
    tokenizer = jaxmp.load_tokenizer(lay_out(tmp_path, TEMPLATES["chatml"]))
    copy, export = tmp_path / "copy", tmp_path / "export"
    copy.mkdir()
    export.mkdir()
    tokenizer_copy.write(tokenizer, copy, chats=chats)
    tokenizer_copy.read(copy, tokenizer.identity, "decoder").save(export)
    assert jaxmp.load_tokenizer(export).chats is chats


def test_what_cannot_chat_is_refused(tmp_path, capsys):
    folder = write_model(tmp_path / "model", "llama", "byte-level, GPT2Tokenizer")
    for flags, message in (
        ("--chat --prompt a", "has none. Name one with --chat-template"),
        ("--system a", "has none. Name one with --chat-template"),
        ("--system a --chat-template None", "--chat-template none is for pairs"),
        ("", "with --prompt"),
        ("--no-chat --system a", "Leave out --no-chat"),
    ):
        assert run(f"generate {folder} {flags}") == 2
        assert message in capsys.readouterr().err


def test_messages_are_answered_from_python(tmp_path, script):
    tokenizer = jaxmp.load_tokenizer(lay_out(tmp_path, TEMPLATES["mistral"]))
    model = make_model(vocab_size=tokenizer.size, sequence_length=128, max_positions=128)
    asked = script(tokenizer, "the</s>", "cat</s>", "it")
    assert jaxmp.generate(model, PLAIN[:1], tokenizer=tokenizer) == "the"
    assert jaxmp.generate(model, [PLAIN[:1], PLAIN[:3]], tokenizer=tokenizer) == ["cat", "it"]
    assert asked[2][0] == list(map(int, TEMPLATES["mistral"]["prompt"].split()))
    for prompts, given, message in (
        (PLAIN[:1], None, "needs tokenizer="),
        (PLAIN[:1], jaxmp.load_tokenizer("bytes"), "with_chat_template"),
        (PLAIN[0], tokenizer, "Put the message in a list"),
        ([PLAIN[:1], "a"], tokenizer, "all must be"),
        ([{"from": "human", "value": "a"}], tokenizer, 'a "role" and a "content"'),
    ):
        with pytest.raises(ValueError, match=message):
            jaxmp.generate(model, prompts, tokenizer=given)


def test_a_run_learns_to_answer_in_a_template_whose_end_is_no_token(tmp_path, capsys, monkeypatch):
    (template := tmp_path / "terse.jinja").write_text(TERSE)
    (data := tmp_path / "a.jsonl").write_text(PAIR * 20)
    flags = f"--data {data} --model.sequence-length 32 --model.hidden 16 --model.dropout 0"
    flags += " --optimizer.decay-steps 60 --eval-every 100"
    out, export = tmp_path / "run", tmp_path / "export"
    assert train(out, f"{flags} --steps 50 --chat-template {template}") == 0
    assert "turns end with 'END', which is no special token" in capsys.readouterr().out

    template.write_text("changed")
    for more in (f"--chat-template {template}", ""):
        tokenizer = open_tasks(parse_train(tiny_run(out, f"{flags} {more}")))[0].tokenizer
        assert tokenizer.chat_template.source == TERSE
        assert any("own copy of the chat template" in x for x in tokenizer.remarks) == bool(more)
    assert jaxmp.load_tokenizer("bytes").with_chat_template(out).chat_template.source == TERSE

    assert run(f"export {out} {export}") == 0
    capsys.readouterr()
    written, real = [], generation._new_ids
    monkeypatch.setattr(
        generation, "_new_ids", lambda *x, **y: written.extend(real(*x, **y)) or written[-1:]
    )
    for source in (out, export):
        assert run(f"generate {source} --prompt ?") == 0
        assert capsys.readouterr() == ("yes\n", "")
    assert written == [list(b"yesEND")] * 2


def test_a_run_on_text_is_prompted_as_it_was_trained(tmp_path, script):
    folder, out = lay_out(tmp_path / "t", TEMPLATES["llama2"]), tmp_path / "run"
    tokenizer = jaxmp.load_tokenizer(folder)
    (data := tmp_path / "a.jsonl").write_text('{"text": "the cat"}\n' * 40)
    flags = f"--tokenizer {folder} --data {data} --out {out} --steps 1 --sample-bytes 0"
    sizes = "--model.layers 1 --model.hidden 8 --model.heads 2 --model.kv-heads 1"
    sizes += " --model.sequence-length 8 --global-batch 2 --mesh.data 1"
    assert run(f"train llama-tiny {flags} {sizes}") == 0
    # A released run's copy of the tokenizer has none of the newer settings, and it saw no BOS.
    released = shutil.copytree(out, tmp_path / "released")
    config = json.loads((file := released / "tokenizer/tokenizer_config.json").read_text())
    del config["jaxmp_document_start"], config["jaxmp_chats"]
    file.write_text(json.dumps(config))
    asked = script(tokenizer, *["cat"] * 4)
    for source in (out, released):
        for more in ("", f"--tokenizer {folder}"):
            assert run(f"generate {source} --prompt the {more}") == 0
    plain = tokenizer.encode("the")
    assert [ids for ids, *_ in asked] == [[1, *plain]] * 2 + [plain] * 2


def test_a_base_keeps_its_special_end_tokens_and_gains_the_templates(tmp_path):
    tokenizer = jaxmp.load_tokenizer(lay_out(tmp_path / "t", TEMPLATES["llama3"]))
    eot, eom, turn = map(tokenizer.id_of, ("<|eot|>", "<|eom|>", "<|im_end|>"))
    model = make_model(vocab_size=tokenizer.size, end_tokens=(7, eom), sequence_length=64)
    jaxmp.save_pretrained(model, tmp_path / "base", tokenizer=tokenizer)
    (data := tmp_path / "a.jsonl").write_text(PAIR * 20)
    flags = f"--init-from {tmp_path}/base --data {data} --chat-template chatml --out {tmp_path}/run"
    task = open_tasks(parse_train(flags.split()))[0]
    assert task.config_to_record().model.end_tokens == (turn, eot, eom)
