"""Fine-tuning, generating and exporting, from the command line."""

import shutil

import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import jaxmp
from commands import FIXTURES, losses, run
from helpers import PEERS, assert_same_bits
from jaxmp.cli.settings import parse_train
from jaxmp.config.presets import preset
from jaxmp.models.pretrained import parameter_shapes
from jaxmp.tasks.tokenizer_choice import check_tokenizer

SMALL = "--model.layers 1 --model.hidden 32 --model.sequence-length 8 --model.target-length 8"
T5 = f"train t5-tiny {SMALL} --global-batch 4 --val-fraction 0 --mesh.data 1"


def test_t5_learns_pairs_and_its_export_answers_and_trains_on(pairs, tmp_path, capsys):
    first, export, tokenizer = tmp_path / "first", tmp_path / "export", tmp_path / "tokenizer"
    shutil.copytree(PEERS / "tokenizer", tokenizer)
    assert run(f"prepare {pairs} --tokenizer {tokenizer} --out {tmp_path}/pairs") == 0
    flags = f"--data {tmp_path}/pairs.idx --steps 80 --optimizer.learning-rate 0.02"
    assert run(f"{T5} {flags} --out {first}") == 0
    assert "0 input(s) are cut" in capsys.readouterr().out
    shutil.rmtree(tokenizer)
    assert run(f"export {first} {export}") == 0
    assert run(f"generate {first} --prompt blue") == run(f"generate {export} --prompt two") == 0
    assert capsys.readouterr().out.splitlines()[1:] == ["blau", "zwei"]

    # At learning rate 0, the second run keeps the first's master weights, bit for bit.
    second = tmp_path / "second"
    flags = f"--data {pairs} --steps 1 --optimizer.learning-rate 0 --init-from {export}"
    assert run(f"{T5} {flags} --out {second}") == 0
    assert losses(second)[0] < 0.1
    before, after = (dict(jaxmp.open_pretrained(x).weights()) for x in (first, second))
    assert_same_bits(after, before)
    assert before["decoder_norm", "scale"].view(np.uint32).astype(np.uint16).any()
    assert run(f"{T5} {flags} --out {second} --init-from {first}") == 2
    assert "--init-from was" in capsys.readouterr().err
    shutil.rmtree(export)
    assert run(f"{T5} {flags} --out {second} --init-from {export}/../export --steps 2") == 0
    assert len(losses(second)) == 2


def test_a_gpt_on_bytes_learns_where_an_output_ends(pairs, tmp_path, capsys):
    flags = "--model.hidden 32 --model.dropout 0 --optimizer.decay-steps 80 --val-fraction 0"
    flags += f" --config {FIXTURES}/tiny.yaml --data {pairs} --steps 80 --out {tmp_path}"
    assert run(f"train {flags}") == run(f"generate {tmp_path} --prompt yes") == 0
    assert capsys.readouterr().out.endswith("\nyesja\n")


def test_another_tokenizer_than_the_pretrained_weights_gets_a_warning():
    config = parse_train(f"--init-from {FIXTURES}/run-v2 --tokenizer bytes".split())
    with pytest.warns(UserWarning, match="those of bytes mean other text"):
        check_tokenizer(config, jaxmp.load_tokenizer("bytes"))


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_run_of_format_1_exports_its_masters_and_generates(tmp_path, capsys):
    assert run(f"export {FIXTURES}/run-v1 {tmp_path}") == 0
    stored = ocp.load((FIXTURES / "run-v1/checkpoints/4").resolve())
    for path, x in jaxmp.open_pretrained(tmp_path).weights().items():
        halves = (stored[".".join((prefix, *path))] for prefix in ("params", "optimizer.remainder"))
        assert_same_bits(np.ascontiguousarray(x), jaxmp.join(*halves))
    capsys.readouterr()
    for source in (FIXTURES / "run-v1", tmp_path):
        assert run(f"generate {source} --prompt Th --top-p 0.9 --seed 3") == 0
    output = capsys.readouterr().out
    assert output.startswith("Th")
    assert output == 2 * output[: len(output) // 2]


def test_a_run_of_format_2_continues_with_its_own_noise(tmp_path, capsys):
    """This command made the fixture, with --steps 2. Never remake it: users have such runs."""
    out = shutil.copytree(FIXTURES / "run-v2", tmp_path / "run")
    command = f"train bert-tiny --config {FIXTURES}/tiny.yaml --model.vocab-size 304 --out {out}"
    command += f" --data {FIXTURES}/text.txt --tokenizer {out}/tokenizer --steps 4"
    assert run(command) == 0
    uninterrupted = [6.379, 6.381, 6.4386, 6.3753]
    np.testing.assert_allclose(losses(out), uninterrupted, rtol=2e-3)
    assert run(f"generate {out} --prompt a") == 2
    assert "A BERT does not generate" in capsys.readouterr().err
    assert run(command.replace("bert-tiny", "gpt-tiny")) == 2
    assert "it trains a BERT, not a GPT" in capsys.readouterr().err


def test_a_gpt_trains_on_the_tokens_of_an_unnamed_tokenizer(tmp_path, capsys):
    command = f"train --config {FIXTURES}/tiny.yaml --data {PEERS}/megatron-int32 --out {tmp_path}"
    command += " --steps 1 --model.sequence-length 2"
    assert run(command) == 2
    assert "holds the token id 70000" in capsys.readouterr().err
    assert run(f"{command} --model.vocab-size 70001 --sample-bytes 9") == 0
    assert run(f"generate {tmp_path} --prompt a") == 2
    assert "unnamed tokenizer" in capsys.readouterr().err


def test_the_pretrained_weights_and_the_tokenizer_set_the_models_defaults():
    config = parse_train(f"--init-from {PEERS}/t5-gated --model.dropout 0.1".split())
    assert (config.model.decoder_layers, config.model.gated, config.model.dropout) == (1, True, 0.1)
    assert (config.optimizer.learning_rate, config.out.name) == (3e-4, "t5-gated-tuned")
    config = parse_train(f"--init-from {PEERS}/gpt gpt2-124m".split())
    assert (config.model.hidden, config.model.sequence_length, config.global_batch) == (16, 32, 32)
    assert parse_train(f"--tokenizer {PEERS}/tokenizer".split()).model.vocab_size == 300
    assert parse_train(f"t5-tiny --tokenizer {PEERS}/tokenizer".split()).model.vocab_size == 401


@pytest.mark.parametrize(("name", "count"), [("t5-220m", 222_903_552), ("bert-base", 110_106_428)])
def test_the_presets_have_the_parameters_of_transformers_models(name, count):
    assert sum(map(np.prod, parameter_shapes(preset(name).model).values())) == count


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("t5-tiny --mesh.pipeline 2 --mesh.split-rank 2", "the decoder would have none"),
        ("t5-tiny --mesh.tensor 2 --mesh.sequence-parallel --model.target-length 7", "6 or 8"),
        ("t5-tiny --model.target-length 2", "Span corruption needs"),
        (f"t5-tiny --data {PEERS}/megatron-int32", "Name it with --tokenizer"),
        (
            f"bert-tiny --data {FIXTURES}/prepared-v1",
            "No task trains the encoder architecture on pairs",
        ),
        ("bert-tiny --model.vocab-size 256", "at least 260"),
        (f"bert-tiny --init-from {PEERS}/gpt", "is a GPT, but the preset is a BERT"),
        (f"--init-from {PEERS}/gpt", "has no tokenizer.json"),
        (f"--init-from {PEERS}/gpt --tokenizer bytes --model.vocab-size 61", "256, not 61"),
        (f"--init-from {PEERS}/gpt --model.sequence-length 64", "has only 32 positions"),
        (f"--init-from {FIXTURES}/run-v1 --model.layers 2", "model.layers is 2, but the weights"),
    ],
)
def test_bad_arguments_are_named_before_any_write(tmp_path, capsys, command, message):
    assert run(f"train {command} --mesh.data 1 --out {tmp_path}/run") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
