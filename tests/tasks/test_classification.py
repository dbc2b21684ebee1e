"""`jaxmp train --task classify` learns, resumes and exports, whole or with an adapter."""

import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmp
from chats import write
from commands import rows
from jaxmp.cli.settings import parse_run
from jaxmp.plan import abstract_run
from jaxmp.trainer.startup import RunSetup
from labelled import CLASSIFIERS, PEER_LABELS, animals, evaluated, output_of, predicted, refusal

SMALL = "--task classify --mesh.data 1 --global-batch 8 --optimizer.decay-steps 60"
SMALL += " --optimizer.learning-rate 0.02 --optimizer.warmup-steps 2 --model.sequence-length 32"


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "a.jsonl", animals())


@pytest.fixture
def bare_encoder(tmp_path):
    """As sentence-transformers saves one: a pooler, no head, and no "bert." before the names."""
    (folder := tmp_path / "bare").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(CLASSIFIERS / "bert" / name)
    config = json.loads((CLASSIFIERS / "bert/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["BertModel"]}))
    tensors = load_file(CLASSIFIERS / "bert/model.safetensors").items()
    kept = {name.removeprefix("bert."): x for name, x in tensors if "classifier" not in name}
    save_file(kept, folder / "model.safetensors")
    return folder


def setup_of(tmp_path, flags):
    return RunSetup(*parse_run(f"--task classify --out {tmp_path}/run {flags}".split()))


@pytest.mark.parametrize(
    ("base", "flags"),
    [
        ("bare", ""),
        ("bare", "--peft lora"),
        pytest.param("bare", "--peft ia3", marks=pytest.mark.slow),
        ("bare", "--peft ptuning --ptuning.tokens 4 --ptuning.width 8 --precision fp16-O2"),
        ("gpt", "--prompt-template {text}:"),
        pytest.param(
            "t5", "--optimizer.learning-rate 0.06 --prompt-template {text}:", marks=pytest.mark.slow
        ),
    ],
)
def test_it_learns_and_its_export_predicts_the_same(
    tmp_path, capsys, data, bare_encoder, base, flags
):
    out, source = tmp_path / "run", bare_encoder if base == "bare" else CLASSIFIERS / base
    line = f"train {SMALL} --init-from {source} --data {data} --val-data {data} --out {out} {flags}"
    output_of(capsys, f"{line} --steps 60 --eval-every 60")
    found, last = evaluated(capsys, out, data, "--mesh.data 1"), rows(out)[-1]
    assert found["accuracy"] == last["val_accuracy"] == last["val_macro_f1"] == 1
    assert found["loss"] == pytest.approx(last["val_loss"], abs=0.02)
    for number, adapter in enumerate(["", "--adapter"] if "lora" in flags else [""]):
        output_of(capsys, f"export {out} {tmp_path}/{number} {adapter}")
        again = evaluated(capsys, tmp_path / str(number), data, "--mesh.data 1")
        assert again["loss"] == pytest.approx(found["loss"], rel=1e-3, abs=1e-6)
    unlabelled = write(tmp_path / "b.jsonl", [{"text": x["text"]} for x in animals()[::-1]])
    recipe = "--precision fp16-O2" if "fp16" in flags else ""
    lines = predicted(capsys, out, unlabelled, f"--mesh.data 1 {recipe}")
    assert [x["label"] for x in lines] == [x["label"] for x in animals()[::-1]]
    error = refusal(capsys, f"predict {out} --data {CLASSIFIERS}/records.jsonl")
    assert re.search("has learned to classify one|must have {text} and {second}", error)
    if "--prompt-template" in flags:
        again = setup_of(tmp_path / "again", f"--init-from {out} --data {data}")
        assert again.config.prompt_template == "{text}:"
    if "ptuning" in flags:  # peft has this name only beside virtual tokens.
        assert "base_model.classifier.bias" in load_file(tmp_path / "0/adapter_model.safetensors")


def test_p_tuning_scores_labels_as_its_training_loss_does(tmp_path, data):
    """The loss of a row of one label is an independent answer for the row that has all three."""
    line = f"{SMALL} --init-from {CLASSIFIERS}/llama --data {data} --precision fp32 --peft ptuning"
    setup = setup_of(tmp_path, f"{line} --ptuning.tokens 3 --model.sequence-length 64")
    state, task = setup.step.init(pretrained=setup.pretrained), setup.task
    [found] = task.log_probabilities(setup.evaluator(state), setup.objectives[0], [0])
    scores = []
    for label in range(3):
        task.corpus.classes[setup.objectives[0].record_of[0]] = label
        batch = {name: x[None] for name, x in setup.objectives[0].sample(0, None).items()}
        scores.append(-setup.step.evaluate(state, batch)[0])
    np.testing.assert_allclose(found, jax.nn.log_softmax(np.array(scores)), atol=1e-4)


@pytest.mark.parametrize(
    "model",
    ["bert-tiny", pytest.param("llama-tiny --model.kv-heads 2", marks=pytest.mark.slow)],
)
def test_it_resumes_on_a_mesh_without_its_flags(tmp_path, capsys, model):
    data = write(tmp_path / "a.jsonl", [{"q": x["text"], "kind": x["label"]} for x in animals()])
    line = f"train {model} --data {data} --precision fp32 --global-batch 8 --model.hidden 16"
    line += " --model.dropout 0.1 --optimizer.decay-steps 9 --optimizer.warmup-steps 1"
    line += " --model.sequence-length 48 --eval-every 2"
    first = f"{line} --task classify --text-field q --label-field kind --mesh.data 1"
    output_of(capsys, f"{first} --out {tmp_path}/whole --steps 4")
    output_of(capsys, f"{first} --out {tmp_path}/parts --steps 2")
    mesh = "--mesh.data 2 --mesh.tensor 2 --mesh.pipeline 2 --mesh.sequence-parallel --zero-stage 3"
    output_of(capsys, f"{line} --out {tmp_path}/parts --steps 4 {mesh}")
    assert rows(tmp_path / "parts") == [
        pytest.approx(x, rel=1e-4) for x in rows(tmp_path / "whole")
    ]
    error = refusal(capsys, f"{first} --out {tmp_path}/parts --model.labels pet place count")
    assert "--model.labels was ['count', 'pet', 'place']" in error


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        "bert-tiny --model.dropout 0.1 --model.attention-dropout 0.1 --precision fp8",
        "gpt-tiny --precision fp16-O2",
        "llama-tiny --model.kv-heads 1 --model.mlp-hidden 512",
        "t5-tiny",
    ],
)
def test_the_fused_kernels_give_the_probabilities_of_fp32(tmp_path, capsys, flags):
    records = [x | {"text": x["text"] + " so" * (n % 25)} for n, x in enumerate(animals(96))]
    out, data = tmp_path / "run", write(tmp_path / "a.jsonl", records)
    line = f"train {flags} --task classify --data {data} --val-data {data} --out {out} --steps 150"
    line += " --model.hidden 128 --model.heads 2 --model.sequence-length 128 --eval-every 150"
    shown = output_of(capsys, f"{line} --optimizer.learning-rate 1e-3").out
    assert "Pallas Adam" in shown
    assert rows(out)[-1]["val_accuracy"] == 1
    # Texts that fit no label leave the probabilities away from 1, where an error would not show.
    unsure = write(tmp_path / "b.jsonl", [x | {"text": x["text"][4:]} for x in records])
    narrow, wide = (evaluated(capsys, out, unsure, f"--precision {x}") for x in ("bf16-O2", "fp32"))
    assert wide["loss"] > 0.3
    assert narrow["loss"] == pytest.approx(wide["loss"], rel=0.03)


def test_a_head_is_kept_for_its_own_labels_alone(tmp_path, data, bare_encoder):
    def weights(source, data):
        setup = setup_of(tmp_path, f"--init-from {source} --data {data}")
        return setup, {path[0] for path in setup.pretrained.weights(setup.config.model)}

    for source in (bare_encoder, CLASSIFIERS / "bert"):
        setup, modules = weights(source, data)
        assert setup.pretrained.name.endswith("with a new classifier")
        assert {"pooler", "classifier"} & modules == {"pooler"}
    own = write(tmp_path / "own.jsonl", [{"text": "a", "label": x.upper()} for x in PEER_LABELS])
    setup, modules = weights(CLASSIFIERS / "bert", own)
    assert "classifier" in modules
    assert setup.config.model.labels == tuple(PEER_LABELS)
    assert setup.task.corpus.classes.tolist() == [0, 1, 2, 3]
    masked_lm = jaxmp.open_pretrained(CLASSIFIERS.parent / "bert-untied")
    assert masked_lm.new_modules(setup.config.model) == ["pooler", "classifier"]


@pytest.mark.parametrize("order", [slice(None), "alternating"])
def test_validation_has_every_class_however_the_file_is_ordered(tmp_path, order):
    labels = np.arange(300) % 2 if order == "alternating" else np.arange(300) // 150
    data = write(tmp_path / "a.jsonl", [{"text": "a", "label": n} for n in labels.tolist()])
    setup = setup_of(tmp_path, f"bert-tiny --data {data} --val-fraction 0.1")
    [held_out, last] = (
        read(slice(None)) for read in setup.batches().in_order(setup.batches().held_out(None))
    )
    assert sum(x["targets"][x["mask"]].sum() for x in (held_out, last)) == 15
    assert 0 < setup.batches().training(0)["targets"].mean() < 1


def test_the_defaults_fit_the_data_and_a_batch_its_longest_record(tmp_path):
    records = [*animals(3000), {"text": "cat " * 40, "label": "pet"}]
    flags = f"--init-from {CLASSIFIERS}/bert --data {write(tmp_path / 'a.jsonl', records)}"
    setup = setup_of(tmp_path, f"{flags} --val-fraction 0")
    config = setup.config
    assert (config.global_batch, config.steps, config.eval_every) == (32, 282, 94)
    widths = [setup.batches().training(step, slice(1))["ids"].shape[1] for step in range(93)]
    assert sorted(widths) == [32] * 92 + [64]


def test_a_class_whose_only_record_is_held_out_is_reported(tmp_path):
    data = write(tmp_path / "a.jsonl", [{"text": "a", "label": x} for x in "xy"])
    report = "".join(setup_of(tmp_path, f"bert-tiny --data {data}").task.first_report())
    assert "there is no training record for 'y'" in report


def test_a_plan_starts_from_a_classifier(tmp_path, capsys):
    line = f"plan --task classify --init-from {CLASSIFIERS}/bert --out {tmp_path}/run --json"
    assert json.loads(output_of(capsys, line).out)["memory"]


@pytest.mark.parametrize("preset", ["bert-tiny", "llama-tiny", "t5-tiny"])
def test_a_plan_needs_no_data(preset):
    config = parse_run([preset, "--task", "classify"])[0]
    assert abstract_run.model_of(config).config.labels
    assert next(iter(abstract_run.batch_types(config).values())).shape == (16, 64)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("bert-tiny --task classify", "needs labelled records"),
        ("bert-tiny --task classify --data {} --prompt-template a", "has no prompt"),
        ("llama-tiny --task classify --data {} --pack", "--pack does not go with --task classify"),
        ("--task classify --data {} --output-field label", "--output-field does not go with"),
        ("--data {} --label-field label", "--label-field needs --task classify"),
        ("t5-tiny --task classify --data {} --model.target-length 4", "has 6 tokens"),
        ("--init-from {1}/bert --data {0} --model.sequence-length 8", "Give --task classify"),
    ],
)
def test_settings_that_cannot_classify_are_refused(tmp_path, capsys, data, flags, message):
    assert message in refusal(
        capsys, f"train {flags.format(data, CLASSIFIERS)} --out {tmp_path}/run"
    )
    assert not (tmp_path / "run").exists()


def test_labels_with_the_same_tokens_are_refused(tmp_path):
    data = write(tmp_path / "a.jsonl", [{"text": "a", "label": x} for x in ("zz", "qq")])
    with pytest.raises(ValueError, match="gives the labels 'qq' and 'zz' the same tokens"):
        setup_of(tmp_path, f"gpt-tiny --tokenizer {CLASSIFIERS}/bert --data {data}")
