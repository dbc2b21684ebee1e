"""The way from conversations, and from pairs and text with a chat model's tokenizer, to samples."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

import jaxmp
from chats import LLAMA, TOKENIZER, chat, set_day, task_of, write
from commands import FIXTURES, run, train
from jaxmp.cli.settings import parse_run
from jaxmp.tasks import preview
from jaxmp.tasks.registry import open_tasks
from jaxmp.trainer import fitted_run, summary
from jaxmp.trainer.startup import RunSetup
from tiny_models import make_model

END_OF_TURN, END_OF_TEXT = 6, 2


@pytest.fixture(autouse=True)
def _ninth(monkeypatch):
    set_day(monkeypatch, 9)


def open_records(tmp_path, records, length=32, flags=""):
    data = write(tmp_path / "a.jsonl", records)
    return task_of(
        tmp_path / "run", f"{LLAMA} --data {data} --model.sequence-length {length} {flags}"
    )


def texts(task):
    """Returns each sample's text, with its trained tokens in upper case."""
    samples = map(task.samples.tokens, range(task.samples.count))
    decode = task.tokenizer.decode
    return [
        "".join(decode([x]).upper() if y else decode([x]) for x, y in zip(*sample, strict=True))
        for sample in samples
    ]


def test_the_loss_is_on_each_answer_and_its_end(tmp_path):
    task = open_records(
        tmp_path, [chat("a", "bc", "d", "e"), chat("f", "g", "h")], flags="--no-pack"
    )
    assert texts(task) == [
        "<s>09<|user|>a<|end|><|assistant|>BC<|END|><|user|>d<|end|><|assistant|>E<|END|>",
        "<s>09<|user|>f<|end|><|assistant|>G<|END|><|user|>h<|end|>",
    ]
    sample = task.objective().sample(0, None)
    assert task.tokenizer.decode(sample["targets"][sample["mask"]]) == "bc<|end|>e<|end|>"
    assert list(task.first_report()) == [
        f"{7 / 28:.1%} of the tokens are trained. The first sample has them between [[ and ]]:",
        "  | <s>09<|user|>a<|end|><|assistant|>[[bc<|end|>]]"
        "<|user|>d<|end|><|assistant|>[[e<|end|>]]",
    ]
    assert task.config_to_record().model.end_tokens == (END_OF_TURN, END_OF_TEXT)
    assert task.corpus.remarks == []


def test_long_conversations_are_cut_or_left_out_and_counted(tmp_path):
    late = chat("aaaaa", "b")
    records = [late, chat("a", "bbb"), late, late, chat("a", "bbbb"), chat("aaaa", "cc"), late]
    task = open_records(tmp_path, records, length=10)
    assert texts(task) == [
        "<s>09<|user|>a<|end|><|assistant|>BBB<|END|>",
        "<s>09<|user|>a<|end|><|assistant|>BBBB",
        "<s>09<|user|>aaaa<|end|><|assistant|>C",
    ]
    assert (
        "2 conversation(s) are cut to 10 tokens by --model.sequence-length, and 4 left out as no "
        "answer starts within those (the longest needs 12)"
    ) in task.objective().description
    assert task.samples.trained_share() == 9 / 33


@pytest.mark.parametrize(
    ("records", "flags", "message"),
    [
        ([chat("a" * 20, "b")] * 3, LLAMA, "Raise --model.sequence-length. The longest"),
        ([chat("a")] * 3, LLAMA, "There is no answer to train on"),
        ([chat("a", "b")] * 3, "", "Name one with --chat-template"),
        ([chat("a", "b")] * 3, "t5-tiny", "encoder-decoder architecture on conversations"),
        (
            [chat("a", "b")] * 3,
            f"bert-tiny --tokenizer {TOKENIZER}",
            "encoder architecture on conv",
        ),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, capsys, records, flags, message):
    assert train(tmp_path / "run", f"{flags} --data {write(tmp_path / 'a.jsonl', records)}") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_only_the_messages_own_special_and_unknown_tokens_are_remarked_on(tmp_path):
    records = [chat("a", "b"), chat("a<|end|>", "b</s>"), chat("a", "!"), chat("!", "b")]
    unknown, special = open_records(tmp_path, records).corpus.remarks
    assert unknown.startswith("2 record(s) hold unknown tokens")
    assert special.startswith("1 record(s) spell out special tokens")


def test_the_shown_sample_is_short_and_printable():
    text = "\x1b[2J\r" + "a" * 5000 + "\n" * 99 + "z" + "qr" * 50
    is_trained = np.arange(len(text)) >= 5104
    is_trained[-100::2] = False
    shown = preview.marked(jaxmp.load_tokenizer("bytes"), np.array([*text.encode()]), is_trained)
    assert shown.startswith(r"  | \x1b[2J\raaa")
    assert "a [... 4,900 characters ...] \n  | \n" in shown
    assert shown.endswith("[[z]]q[[r]]q[[r]] [... 96 more token(s)]")
    assert len(shown) < 400


PAIRS = [
    {"q": "a", "r": "b"},
    {"q": "<s>c", "r": "d"},
    {"q": "", "r": "e"},
    {"q": "fghijk", "r": "l"},
]
FIELDS = "--input-field q --output-field r"


@pytest.fixture
def without_template(tmp_path):
    folder = shutil.copytree(TOKENIZER, tmp_path / "tokenizer")
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    file.write_text(json.dumps(settings))
    return f"--tokenizer {folder}"


def test_pairs_take_the_template_or_else_the_start_token(tmp_path, without_template):
    task = open_records(tmp_path, PAIRS, flags=FIELDS)
    assert texts(task)[0] == "<s>09<|user|>a<|end|><|assistant|>B<|END|>"
    task = open_records(tmp_path, PAIRS, length=5, flags=f"{FIELDS} {without_template}")
    assert texts(task) == ["<s>aB</S>", "<s>cD</S>", "<s>E</S>", "<s>ijkL</S>"]
    assert "; 1 pair(s) are cut" in task.samples.description
    t5 = task_of(
        tmp_path / "run", f"t5-tiny --tokenizer {TOKENIZER} --data {task.config.data[0]} {FIELDS}"
    )
    assert t5.corpus.kind == "pairs"


@pytest.mark.parametrize("name", ["none", "None"])
def test_pairs_can_do_without_the_tokenizers_template(tmp_path, name):
    flags = f"{FIELDS} --chat-template {name}"
    task = open_records(tmp_path, PAIRS, flags=flags)
    assert texts(task)[0] == "<s>aB</S>"
    assert "chat_template" not in task.tokenizer.config_for_transformers()
    assert (
        run(f"prepare {task.config.data[0]} {flags} --tokenizer {TOKENIZER} --out {tmp_path}/p")
        == 0
    )
    assert texts(task_of(tmp_path / "run", f"{LLAMA} --data {tmp_path}/p"))[0] == "<s>aB</S>"


def test_what_the_template_drops_is_counted(tmp_path):
    thinks = chat("a", "b")
    thinks["messages"][1]["reasoning_content"] = "c"
    [remark] = open_records(tmp_path, [chat("a", "b"), thinks, thinks]).corpus.remarks
    assert remark.startswith(f"In 2 conversation(s), such as {tmp_path}/a.jsonl, line 2, the chat")
    assert "drops all reasoning" in remark


@pytest.mark.parametrize(
    ("flags", "is_noted"),
    [("", False), ("--peft lora", True), (f"--peft lora --model.end-tokens {END_OF_TURN}", False)],
)
def test_an_adapter_that_is_to_learn_a_new_end_token_gets_a_note(base, tmp_path, flags, is_noted):
    data = write(tmp_path / "a.jsonl", [chat("a", "b")] * 3)
    line = f"--init-from {base} --data {data} --out {tmp_path}/run {flags}"
    *_, last = open_tasks(parse_run(line.split())[0])[0].first_report()
    assert last.startswith("Note: a turn ends with <|end|>, which") == is_noted


def test_each_document_starts_with_one_start_token(tmp_path):
    long = "ab " * 20_000  # It is tokenized in several pieces.
    task = open_records(tmp_path, [{"text": "a"}, {"text": "<s>b"}, {"text": long}])
    assert task.tokenizer.decode(task.corpus[:]) == f"<s>a</s><s>b</s><s>{long}</s>"


def test_prepared_data_has_the_template_or_says_that_it_lacks_it(tmp_path, without_template):
    data, out = write(tmp_path / "a.jsonl", PAIRS), tmp_path / "run"
    kinds = {"chat": f"--tokenizer {TOKENIZER}", "plain": without_template}
    kinds["named"] = f"{without_template} --chat-template {TOKENIZER}"
    for name, flags in kinds.items():
        assert run(f"prepare {data} {FIELDS} {flags} --out {tmp_path / name}") == 0
    assert run(f"prepare {data} --text-field r {without_template} --out {tmp_path}/text") == 0
    notes = {x: json.loads((tmp_path / f"{x}.jaxmp.json").read_text()) for x in (*kinds, "text")}
    assert [x["format_version"] for x in notes.values()] == [2, 1, 2, 1]
    assert (tmp_path / "chat.bin").read_bytes() == (tmp_path / "named.bin").read_bytes()

    remarks = task_of(out, f"{LLAMA} --data {tmp_path}/plain").corpus.remarks
    assert "were prepared without the chat template" in remarks[0]
    task = task_of(out, f"llama-tiny --data {tmp_path}/named")
    assert (
        task.tokenizer.chat_template.source == jaxmp.load_tokenizer(TOKENIZER).chat_template.source
    )
    with pytest.raises(ValueError, match="and this run has another"):
        task_of(out, f"{LLAMA} --data {tmp_path}/chat --chat-template chatml")
    with pytest.raises(ValueError, match="mixes inputs and outputs with conversations"):
        task_of(out, f"{LLAMA} --data {tmp_path}/chat {tmp_path}/plain")

    assert task_of(out, f"{LLAMA} --data {tmp_path}/text").corpus.remarks == []
    del notes["text"]["document_start"]
    (tmp_path / "text.jaxmp.json").write_text(json.dumps(notes["text"]))
    [remark] = task_of(out, f"{LLAMA} --data {tmp_path}/text").corpus.remarks
    assert "without the token that the tokenizer puts before a text" in remark


def test_stored_conversations_open_and_a_changed_index_is_found(tmp_path):
    """`jaxmp prepare` wrote the fixture in format 2. Never remake it: users have such files."""
    folder = shutil.copytree(FIXTURES / "prepared-v2", tmp_path / "data")
    flags = f"{LLAMA} --data {folder} --model.sequence-length 64"
    found = texts(task_of(tmp_path / "run", flags))
    assert len(found) == 16
    assert found[0] == (
        "<s>29<|system|>de<|end|><|user|>red<|end|><|assistant|>ROT<|END|>"
        "<|user|>blue<|end|><|assistant|>BLAU<|END|>"
    )
    index = bytearray((folder / "chats.idx").read_bytes())
    index[-16] -= 1  # The last conversation now starts with an answer.
    (folder / "chats.idx").write_bytes(index)
    with pytest.raises(ValueError, match=r"chats\.idx is damaged: it lacks the SHA-256"):
        task_of(tmp_path / "run", flags)


@pytest.mark.parametrize(
    ("count", "flags", "expected"),
    [
        (20, "", (20, 1, 1)),
        (20, "--mesh.data 2", (20, 2, 1)),
        (20, "--steps 99 --global-batch 6 --micro-batch 3", (99, 6, 3)),
        (200, "--no-pack --mesh.data 3", (66, 9, 1)),
        (200, "--no-pack --mesh.data 4 --micro-batch 4", (37, 16, 4)),
        (200, "--no-pack", (74, 8, 1)),
        (400, "--no-pack --global-batch 1", (1000, 1, 1)),
        (20, "llama-tiny", (1000, 16, None)),
    ],
)
def test_the_defaults_of_fine_tuning_follow_the_data(base, tmp_path, count, flags, expected):
    data = write(tmp_path / "a.jsonl", [chat("a", "b")] * count)
    line = f"--init-from {base} --data {data} --out {tmp_path}/run --mesh.data 1 {flags}"
    config = RunSetup(*parse_run(line.split())).config
    assert (config.steps, config.global_batch, config.micro_batch) == expected
    assert config.pack == ("--no-pack" not in flags)
    assert config.model.sequence_length == (64 if "tiny" in flags else 1024)


@pytest.mark.parametrize("length", [4096, 4097])
def test_a_sequence_beyond_the_models_context_gets_a_note(base, tmp_path, length):
    data = write(tmp_path / "a.jsonl", [chat("a", "b")] * 3)
    line = f"--init-from {base} --data {data} --out {tmp_path}/run --model.sequence-length {length}"
    shown = "\n".join(summary.before_training(RunSetup(*parse_run(line.split())), None))
    assert ("exceeds the 4096 positions" in shown) == (length > 4096)


def test_a_run_resumes_with_the_batch_that_was_fitted_to_it(base, tmp_path):
    data = write(tmp_path / "a.jsonl", [chat("a", "b")] * 40)
    line = f"--init-from {base} --data {data} --out {tmp_path}/run --no-pack --mesh.data"
    (tmp_path / "run").mkdir()
    RunSetup(*parse_run(f"{line} 3".split())).begin(0)
    with mock.patch.object(fitted_run.run_record, "has_checkpoint", return_value=True):
        assert RunSetup(*parse_run(f"{line} 1".split())).config.global_batch == 9
        with pytest.raises(ValueError, match="keeps the --global-batch 9 that it began with"):
            RunSetup(*parse_run(f"{line} 2".split()))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("base"), jaxmp.load_tokenizer(TOKENIZER)
    model = make_model(family="llama", layers=1, vocab_size=tokenizer.size, sequence_length=4096)
    jaxmp.save_pretrained(model, folder, tokenizer=tokenizer)
    return folder
