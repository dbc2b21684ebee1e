"""`jaxmp eval` and `jaxmp predict` give what transformers and scikit-learn do, on any mesh."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxmp
from chats import write
from jaxmp.data import label_scoring
from labelled import (
    ANSWERS,
    CLASSIFIERS,
    PEER_LABELS,
    RECORDS,
    evaluated,
    output_of,
    predicted,
    refusal,
)

DATA = CLASSIFIERS / "records.jsonl"
ONE_DEVICE = "--mesh.data 1 --global-batch 5"
ALL_AXES = "--mesh.data 2 --mesh.tensor 2 --mesh.pipeline 2 --mesh.sequence-parallel --zero-stage 3"
ALL_AXES += " --global-batch 8"
PAIR = "--input-field sentence1 --output-field sentence2"


def assert_measures(found, expected):
    assert found["count"] == len(RECORDS)
    for name in ("loss", "accuracy", "macro_f1"):
        assert found[name] == pytest.approx(expected[name], rel=1e-4), name
    confusions = np.array(expected["confusions"])
    seen = confusions.sum(0) + confusions.sum(1) > 0
    assert {label: [*row.values()] for label, row in found["classes"].items()} == {
        label: pytest.approx(expected["classes"][label]) for label in np.array(PEER_LABELS)[seen]
    }
    np.fill_diagonal(confusions, 0)
    listed = [(x["count"], x["label"], x["predicted"]) for x in found["confusions"]]
    mistakes = [(n, PEER_LABELS[a], PEER_LABELS[b]) for (a, b), n in np.ndenumerate(confusions)]
    assert sorted(listed) == sorted(x for x in mistakes if x[0])
    assert [x[0] for x in listed] == sorted((x[0] for x in listed), reverse=True)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("bert", ONE_DEVICE), ("bert", ALL_AXES), ("bert-lora", f"{ONE_DEVICE} --base {{}}/bert")],
)
def test_a_bert_classifier_of_hugging_faces_has_their_figures(capsys, name, flags):
    flags = f"{flags.format(CLASSIFIERS)} --model.sequence-length 16"
    assert_measures(evaluated(capsys, CLASSIFIERS / name, DATA, flags), ANSWERS[name])
    lines, expected = predicted(capsys, CLASSIFIERS / name, DATA, flags), ANSWERS[name]
    probabilities = np.array(expected["probabilities"])
    assert [x["label"] for x in lines] == [PEER_LABELS[n] for n in probabilities.argmax(1)]
    np.testing.assert_allclose([x["probability"] for x in lines], probabilities.max(1), atol=1e-5)


@pytest.fixture
def all_labels(tmp_path):
    """Returns an export's note of the labels, one of which no record has."""

    def with_labels(name):
        (folder := tmp_path / name).mkdir()
        for file in (CLASSIFIERS / name).iterdir():
            (folder / file.name).symlink_to(file)
        task = {"format_version": 1, "task": "classify", "model.labels": PEER_LABELS}
        (folder / "jaxmp_task.json").write_text(json.dumps(task))
        return folder

    return with_labels


@pytest.mark.parametrize(
    ("name", "flags"), [("gpt", ONE_DEVICE), ("llama", ALL_AXES), ("t5", ALL_AXES)]
)
def test_labels_in_one_row_score_as_in_a_forward_pass_each(capsys, all_labels, name, flags):
    assert_measures(evaluated(capsys, all_labels(name), DATA, flags), ANSWERS[name]["classes"])


@pytest.mark.parametrize("name", ["gpt", "t5"])
def test_labels_that_need_several_rows_score_the_same(capsys, monkeypatch, all_labels, name):
    monkeypatch.setattr(label_scoring, "_MOST_LABEL_TOKENS", 8)
    found = evaluated(capsys, all_labels(name), DATA, ONE_DEVICE)
    assert_measures(found, ANSWERS[name]["classes"])


@pytest.mark.parametrize(("name", "flags"), [("gpt", ONE_DEVICE), ("llama", ALL_AXES)])
def test_every_token_of_a_text_counts_once(tmp_path, capsys, name, flags):
    texts = write(tmp_path / "a.jsonl", [{"text": " ".join(x.values())} for x in RECORDS])
    found = evaluated(capsys, CLASSIFIERS / name, texts, f"{flags} --model.sequence-length 16")
    assert found.pop("count") == len(RECORDS)
    assert found.pop("bytes") == sum(len(" ".join(x.values())) for x in RECORDS)
    assert found == pytest.approx(ANSWERS[name]["text"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "flags"), [("gpt", ONE_DEVICE), ("llama", ALL_AXES), ("t5", ONE_DEVICE)]
)
def test_pairs_have_their_loss_and_their_greedy_text(tmp_path, capsys, name, flags):
    source, expected = CLASSIFIERS / name, ANSWERS[name]
    found = evaluated(capsys, source, DATA, f"{flags} {PAIR}")
    assert found == pytest.approx(expected["pairs"] | {"count": len(RECORDS)}, rel=1e-4)
    (inputs := tmp_path / "a.txt").write_text("\n\n".join(x["sentence1"] for x in RECORDS))
    lines = predicted(capsys, source, inputs, f"{flags} --max-tokens 4")
    tokenizer = jaxmp.load_tokenizer(source).fit(jaxmp.open_pretrained(source).config.architecture)
    assert [x["text"] for x in lines] == [*map(tokenizer.decode, expected["generated"])]


def test_the_report_has_tables_and_its_progress_stays_off_standard_output(capsys):
    line = f"eval {CLASSIFIERS}/bert --data {DATA} {ONE_DEVICE} --model.sequence-length 16"
    printed, expected = output_of(capsys, line), ANSWERS["bert"]
    assert printed.out.split()[:5] == ["label", "precision", "recall", "F1", "records"]
    assert " taken for " in printed.out
    totals = f"accuracy: {expected['accuracy']:.2%}\nmacro F1: {expected['macro_f1']:.4f}\n"
    assert printed.out.endswith(totals)
    assert "record(s) are cut to 16 tokens" in printed.err
    assert printed.err.endswith("Evaluating 13/13\n")


def test_a_hugging_face_dataset_may_number_its_labels(tmp_path, capsys):
    numbered = [x | {"label": PEER_LABELS.index(x["label"])} for x in RECORDS]
    data, flags = write(tmp_path / "a.jsonl", numbered), f"{ONE_DEVICE} --model.sequence-length 16"
    assert_measures(evaluated(capsys, CLASSIFIERS / "bert", data, flags), ANSWERS["bert"])


def test_a_bert_classifier_loads_in_python_and_exports_what_it_read(tmp_path):
    model = jaxmp.load_pretrained(CLASSIFIERS / "bert")
    assert model.config.labels == tuple(PEER_LABELS)
    assert model(np.ones((3, 5), np.int32)).shape == (3, 4)
    jaxmp.save_pretrained(model, tmp_path)
    ours, theirs = (
        json.loads((x / "config.json").read_text()) for x in (tmp_path, CLASSIFIERS / "bert")
    )
    assert (ours["architectures"], ours["id2label"]) == (
        theirs["architectures"],
        theirs["id2label"],
    )
    assert ours["label2id"] == {"no": 0, "no go": 1, "up": 2, "ok": 3}
    np.testing.assert_equal(
        *(load_file(x / "model.safetensors") for x in (tmp_path, CLASSIFIERS / "bert"))
    )
    with pytest.raises(ValueError, match="has no head for these labels"):
        jaxmp.load_pretrained(CLASSIFIERS / "bert", labels=("a", "b", "c", "d"))


def test_an_untrained_ia3_changes_no_figure(tmp_path, capsys):
    model = jaxmp.peft.apply(jaxmp.load_pretrained(CLASSIFIERS / "bert"), "ia3")
    jaxmp.save_adapter(model, tmp_path, base=CLASSIFIERS / "bert")
    found = evaluated(capsys, tmp_path, DATA, f"{ONE_DEVICE} --model.sequence-length 16")
    assert_measures(found, ANSWERS["bert"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval {0}/gpt --data {1}", "To learn its labels, give --task classify"),
        ("eval {0}/gpt --data {1} --label-field label", "--label-field needs --task classify"),
        ("eval {0}/bert --data {1} --exact-match", "--exact-match needs pairs or conversations"),
        ("eval {0}/bert --data {1} --model.labels a b", "fixes its labels"),
        ("eval {0}/bert --data {1} --checkpoint best", "is not a run's folder"),
        ("eval {0}/bert --data {1} --mesh.data 2 --global-batch 3", "does not divide"),
        ("eval {0}/../bert --data {1} --task classify", "has no head for labels"),
        ("eval {0}/gpt --data {1} --task classify --model.labels no ok", "line 3 has the label"),
        ("eval {0}/gpt --data {1} --task classify --prompt-template {{text}}", "{second} once"),
        ("eval {0}/gpt --data {1} --task classify --model.sequence-length 16", "no room for text"),
        ("eval {0}/bert --data {1} --data {1}", "--data is repeated"),
        ("eval {0}/gpt --data {1} --task classify --model.labels a,b", "with spaces between"),
        ("predict {0}/gpt --data {1} --task classify", "Name the labels to choose from"),
        ("predict {0}/gpt --data {1}", "--input-field names another input"),
        ("predict {0}/bert --data {0}/../../prepared-v1", "is prepared data"),
    ],
)
def test_what_cannot_be_measured_is_refused(capsys, line, message):
    assert message in refusal(capsys, line.format(CLASSIFIERS, DATA))


def test_a_prompt_beyond_the_models_positions_is_refused_with_its_line(tmp_path, capsys):
    data = write(tmp_path / "a.jsonl", [{"input": "a"}, {"input": "z" * 90}])
    error = refusal(capsys, f"predict {CLASSIFIERS}/gpt --data {data} {ONE_DEVICE}")
    assert "a.jsonl, line 2: The model has 80 positions" in error
