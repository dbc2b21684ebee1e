"""A run uses its tokenizer's special tokens, from the first batch to the export."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

import jaxmp
from commands import FIXTURES, run, tiny_run, train
from jaxmp.checkpoint import tokenizer_copy
from jaxmp.cli.settings import parse_train
from jaxmp.data.corpus import open_corpus
from jaxmp.data.sources import find_sources
from jaxmp.models import generation
from jaxmp.tasks.registry import open_tasks, task_class
from jaxmp.tasks.tokenizer_choice import choose_tokenizer
from jaxmp.trainer.loop import Trainer
from tiny_models import make_model
from tokenizer_folders import CASES, lay_out

T5, BERT = "unigram, T5Tokenizer", "vocab.txt, BertTokenizer"
LLAMA = "byte-fallback, LlamaTokenizer"
END = 2
"""The id of </s> in LLAMA."""


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def pairs_of(*pairs):
    return [{"input": given, "output": wanted} for given, wanted in pairs]


def samples(tmp_path, preset, case, records):
    """Returns every sample of the records, with three draws of its masks, and the end token."""
    data, folder = write_records(tmp_path / "a.jsonl", records), lay_out(tmp_path / "t", case)
    flags = f"{preset} --model.sequence-length 8 --tokenizer {folder} --out {tmp_path}/run"
    task = open_tasks(parse_train(f"{flags} --data {data}".split()))[0]
    objective, rng = task.objective(), np.random.default_rng(0)
    return [objective.sample(n, rng) for n in [*range(objective.count)] * 3], task.tokenizer.end


def write_base(folder, case, family="gpt", **changes):
    """Writes a model one id short of its tokenizer, whose config names another end token."""
    sizes = {"vocab_size": CASES[case]["size"] - 1, "end_tokens": (7,)}
    jaxmp.save_pretrained(make_model(family=family, **sizes | changes), folder)
    return folder


def test_records_with_unknown_and_special_tokens_are_counted(tmp_path, capsys):
    records = pairs_of(
        ("the cat", '{"n": 1}'),
        ("{", "was <s>ten</s> two"),
        ("<extra_id_3> it <pad>", "the"),
        ("the", "cat"),
        ("it <extra_id_0>", "two"),
    )
    data, folder = write_records(tmp_path / "a.jsonl", records), lay_out(tmp_path / "t", T5)
    assert run(f"prepare {data} --tokenizer {folder} --out {tmp_path}/prepared") == 0
    outputs = [capsys.readouterr().out]
    for source in (data, tmp_path / "prepared.bin"):
        corpus = open_corpus(find_sources([source]), jaxmp.load_tokenizer(folder))
        outputs.append("\n".join(corpus.remarks))
    for output in outputs:
        assert "2 record(s) hold unknown tokens" in output
        assert "3 record(s) spell out special tokens" in output


def test_gpt2s_end_token_is_special_and_not_unknown(tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"text": "a<|endoftext|>"}, {"text": "語"}])
    tokenizer = jaxmp.load_tokenizer(lay_out(tmp_path / "t", "byte-level, GPT2Tokenizer"))
    corpus = open_corpus(find_sources([data]), tokenizer)
    assert [remark[:27] for remark in corpus.remarks] == ["1 record(s) spell out speci"]
    assert tokenizer.decode(corpus[:].tolist()) == "a<|endoftext|>語<|endoftext|>"


@pytest.mark.parametrize(
    ("preset", "case", "records"),
    [
        ("gpt-tiny", LLAMA, pairs_of(("a", "it</s>"), ("a", "it</s></s>"))),
        ("t5-tiny", T5, pairs_of(("it</s>", "the</s>"), ("it " * 6 + "</s> it", "it"))),
        ("t5-tiny", T5, [{"text": "the cat " * n} for n in (1, 2, 3, 2, 1, 1, 3, 1, 2) * 3]),
    ],
    ids=["a decoder's pairs", "an encoder's pairs", "spans"],
)
def test_a_sample_ends_with_one_end_token(tmp_path, preset, case, records):
    found, end = samples(tmp_path, preset, case, records)
    for sample in found:
        rows = [sample["targets"][sample["mask"]]]
        if "encoder_ids" in sample:
            rows.append(sample["encoder_ids"][: sample.get("attention_mask")])
        for row in rows:
            assert (row[-2:] == end).tolist() == [False, True]


@pytest.mark.parametrize("flags", ["", "--model.no-sentence-order"])
def test_a_sample_of_bert_ends_with_one_separator(tmp_path, flags):
    records = [{"text": "the cat " * n} for n in (1, 2, 3, 2, 1, 1, 3, 1, 2) * 3]
    found, end = samples(tmp_path, f"bert-tiny {flags}", BERT, records)
    for sample in found:
        sample["ids"][sample["target_positions"]] = sample["targets"]
        assert (sample["ids"][-2:] == end).tolist() == [False, True]


@pytest.mark.parametrize(
    ("case", "new", "added", "whole"),
    [
        (LLAMA, ["▁cat", "</s>"], " cat", "the cat"),
        ("unigram, TokenizersBackend", ["▁cat", "▁it"], " cat it", "the cat it"),
        (BERT, ["##n", "cat"], "n cat", "then cat"),
    ],
)
def test_an_output_is_decoded_with_its_prompt(
    tmp_path, monkeypatch, capsys, case, new, added, whole
):
    model = make_model(vocab_size=CASES[case]["size"])
    tokenizer = jaxmp.load_tokenizer(lay_out(tmp_path / "t", case))
    jaxmp.save_pretrained(model, tmp_path / "model", tokenizer=tokenizer)
    drawn = np.array([list(map(tokenizer.id_of, new))]), [len(new)], True
    monkeypatch.setattr(generation, "_run", lambda *_: drawn)
    assert jaxmp.generate(model, "the", tokenizer=tokenizer, max_tokens=2) == added
    assert run(f"generate {tmp_path}/model --prompt the --max-tokens 2") == 0
    assert capsys.readouterr().out == whole + "\n"


@pytest.mark.parametrize(("family", "case"), [("gpt", LLAMA), ("t5", T5), ("bert", BERT)])
def test_the_model_of_a_run_follows_its_tokenizer(tmp_path, capsys, family, case):
    base = lay_out(write_base(tmp_path / "base", case, family), case)
    model = parse_train(f"--init-from {base} --out {tmp_path}/run".split()).model
    end = CASES[case]["roles"]["sep_token" if family == "bert" else "eos_token"]
    assert (model.vocab_size, model.end_tokens) == (CASES[case]["size"], (end,))
    assert run(f"train --init-from {base} --peft lora --mesh.data 1 --out {tmp_path}/run") == 2
    assert "under --peft it is frozen" in capsys.readouterr().err


def test_end_tokens_that_agree_or_are_given_are_kept(tmp_path):
    base = lay_out(write_base(tmp_path / "base", LLAMA, end_tokens=(7, END)), LLAMA)
    flags = f"--init-from {base} --out {tmp_path}/run"
    assert parse_train(flags.split()).model.end_tokens == (7, END)
    assert parse_train(f"{flags} --model.end-tokens 9".split()).model.end_tokens == (9,)


def test_an_adapter_records_the_end_token_that_it_learned(tmp_path):
    tokenizer = jaxmp.load_tokenizer(lay_out(tmp_path / "t", LLAMA))
    model = make_model(peft=("ia3",), vocab_size=tokenizer.size)
    jaxmp.save_adapter(model, tmp_path / "adapter", tokenizer=tokenizer)
    found = json.loads((tmp_path / "adapter/generation_config.json").read_text())
    assert (found["bos_token_id"], found["eos_token_id"]) == (1, END)


def test_a_grown_run_resumes_and_exports_with_its_tokenizer(tmp_path, capsys):
    base, out, export = tmp_path / "base", tmp_path / "run", tmp_path / "export"
    write_base(base, LLAMA, hidden=8, heads=2, tie_embeddings=False)
    settings = {"chat_template": "{{ messages }}", "padding_side": "left", "own_setting": [1]}
    lay_out(base, LLAMA, **settings)
    data = write_records(tmp_path / "a.jsonl", [{"text": "the cat</s>"}] * 20)
    flags, size = f"--init-from {base} --data {data}", CASES[LLAMA]["size"]
    assert train(out, f"{flags} --steps 1") == 0
    assert f"embedding grows from {size - 1} to {size} ids" in capsys.readouterr().out
    shutil.rmtree(base)
    config = parse_train(tiny_run(out, flags))
    with mock.patch.object(tokenizer_copy, "read", wraps=tokenizer_copy.read) as read:
        assert open_tasks(config)[0].tokenizer.size == size
    assert read.call_count == 1
    assert train(out, f"{flags} --steps 2") == run(f"export {out} {export}") == 0
    config = json.loads((export / "config.json").read_text())
    assert (config["vocab_size"], config["bos_token_id"], config["eos_token_id"]) == (size, 1, END)
    found = json.loads((export / "tokenizer_config.json").read_text())
    assert {name: found[name] for name in settings} == settings
    assert not [name for name in found if "jaxmp" in name]

    # A run may have recorded the end token of its base, though it learned the tokenizer's.
    record = json.loads((out / "run.json").read_text())
    record["settings"]["model.end_tokens"] = [7]
    (out / "run.json").write_text(json.dumps(record))
    assert jaxmp.open_pretrained(out).config.end_tokens == (END, 7)


@pytest.mark.parametrize("change", [{}, {"tokenizer_class": "BertJapaneseTokenizer"}])
def test_a_run_resumes_with_the_tokens_that_it_began_with(tmp_path, monkeypatch, change):
    """The first release made the run with these flags, and stored the targets of its next steps.

    It ignored the folder's added token and its setting, and added an end token even after one.
    """
    monkeypatch.chdir(shutil.copytree(FIXTURES / "run-tokenizer", tmp_path / "copy"))
    file = tmp_path / "copy/tokenizer/tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    flags = "t5-tiny --model.target-length 8 --data text.jsonl --tokenizer tokenizer"
    batches = Trainer(parse_train(tiny_run("run", flags)))._setup.batches()
    found = [batches.training(step)["targets"] for step in range(2, 12)]
    np.testing.assert_array_equal(found, np.load("targets.npz")["arr_0"])
    if change:
        return
    config = parse_train(tiny_run("run", flags))
    tokenizer = choose_tokenizer(config, sources := find_sources(config.data))
    assert "goes on with its own copy" in open_corpus(sources, tokenizer).remarks[-1]
    data = write_records(tmp_path / "a.jsonl", pairs_of(("it", "it</s>")))
    corpus = open_corpus(find_sources([data]), tokenizer)
    objective = task_class("encoder-decoder", corpus.kind)(config, corpus, tokenizer).objective()
    assert objective.sample(0, None)["targets"][1:3].tolist() == [tokenizer.end] * 2
