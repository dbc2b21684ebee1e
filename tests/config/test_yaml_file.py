"""Config files in the forms that people save and type, and malformed ones."""

import dataclasses
import os

import pytest
import yaml

from commands import run
from jaxmp.cli.settings import parse_plan, parse_train
from jaxmp.config.presets import PRESETS, preset
from jaxmp.config.schema import TrainConfig, flatten
from jaxmp.config.yaml_file import ConfigFile

CLEAN = "steps: 7\ndata: [книги, 本.txt]\nmodel:\n  layers: 3\n  checkpointing: full\n"
SETTINGS = {
    "steps": 7,
    "data": ["книги", "本.txt"],
    "model.layers": 3,
    "model.checkpointing": "full",
}
BOMB = "[&a0 x, " + ", ".join(f"&a{n + 1} [{f'*a{n}, ' * 3}]" for n in range(30)) + "]"


@pytest.fixture
def changes(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        settings = flatten(ConfigFile(tmp_path / "run.yaml").apply(TrainConfig()))
        return {name: x for name, x in settings.items() if x != flatten(TrainConfig())[name]}

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_marked_encoding_and_line_end(changes, encoding, newline):
    text = "\ufeff" + CLEAN.replace("\n", newline)
    assert changes(text, encoding) == SETTINGS
    with pytest.raises(ValueError, match=r"line 6: unknown setting sede. Did you mean seed"):
        changes(text + "sede: 1", encoding)


@pytest.mark.parametrize(
    "text",
    [
        "\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("\n", "\t\n\t\n \t# a\n") + "\t",
        CLEAN.replace(": ", ":\t").replace(", ", ",\t").replace("\n", "\t# a\n"),
        CLEAN.replace("\n", "\n\ufeff"),
        "# Заметка\n---\n" + CLEAN + "...\n",
        "MODEL: {Checkpointing: FULL, Layers: 3}\nData:\n- книги\n- 本.txt\nSteps: 7",
        '{"steps": "7", "data": ["книги", "本.txt"], "mesh": null,\n'
        ' "model": {"layers": 3.0, "checkpointing": "full"}}',
    ],
)
def test_any_layout_letter_case_and_order(changes, text):
    assert changes(text) == SETTINGS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(
            ("steps: " + x, 10_000)
            for x in ("10_000", "1e4", "1E+4", "10000.0", "+010000", "१००००")
        ),
        ("steps: 9007199254740993", 2**53 + 1),
        ("steps: 9.007199254740993e15", 2**53 + 1),
        *(("mask_rate: " + x, 1e-4) for x in ("1e-4", "1.E-04", ".000_1", "!!float 1e-4")),
        ("out: 'none'", "none"),
        *((f"out:\t{x}\t", "a\t# b") for x in ("'a\t# b'", '"a\t# b"', '"a\\\t# b"')),
        ("text_field: $text", "$text"),
        ("out: ~/runs", os.path.expanduser("~/runs")),
        ("text_field: !!str null", "null"),
        ("eval_every: &often 100\ncheckpoint_every: *often", 100),
    ],
)
def test_values_are_exact(changes, text, expected):
    assert [(type(x), x) for x in changes(text).values()] == [(type(expected), expected)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mask_rate: 0,15", "must be a number, not '0,15'. Write numbers with no comma"),
        ("micro_batch: 1,000", "whole number or null, not '1,000'. Write numbers with no comma"),
        ("optimizer: {learning_rate: 0,001}", "no comma"),
        ("steps: 10.000", "If the point groups thousands, write 10_000"),
        ("steps: 1.0000000000000000001", "must be a whole number"),
        ("steps: 1e-3", "must be a whole number"),
        ("steps: 1e999999999", "out of range"),
        ("steps: 1e" + "9" * 30, "must be a whole number"),
        ("mask_rate: 1e-400", "out of range"),
        ("mask_rate: 1e400", "out of range"),
        ("mask_rate: nan", "must be finite"),
        ("optimizer: {clip_norm: -Inf}", "must be finite"),
        ("steps: inf", "must be finite"),
        ("mask_rate: .nan", "must be a number"),
        ("data: ~", "That means null"),
        ("data: [a, [b]]", "must be a path or a list of paths, not a list"),
        ("SEED: 2", "seed is set twice"),
        ("model: {layers: 1, Layers: 1}", "model.layers is set twice"),
        ("optimiser:", r"Did you mean optimizer\?"),
        ("optimizer: {learningRate: 1}", r"Did you mean learning_rate\?"),
        ("model: {step: 1}", "Did you mean steps, not indented"),
        ("mesh.data: 2", "Did you mean data, indented under `mesh:`"),
        ("model: {family: t5}", "unknown setting model.family"),
        ("\tsteps: 1", "Use spaces, not tabs"),
        ("preset: gpt2-124m", "The preset goes on the command line"),
        ("device-memory: 80", "as --device-memory of `jaxmp plan`"),
        ("steps\u200b: 1", r"U.200B \(zero width space\)"),
        ("st\u0435ps: 1", r"U.0435 \(cyrillic small letter ie\)"),
        ("model: {checkpointing: n\u043ene}", "must be one of .* U.043E"),
        ("out: $HOME/runs/a", "Variables are not expanded.*~/"),
        ("data: [a, 'b/${USER}']", "Variables are not expanded"),
        ("out: ~no-such-user/a", "no user's home"),
        ("steps:\xa01\nout: a", "Line 2 has a no-break space"),
        ("steps\uff1a1\nout: a", "Line 2 has a full-width colon"),
        ("\xa0\xa0data: 2", "indented with U.00A0"),
        ("out: “runs/a”", "quotes are curly"),
        ('out: "C:\\runs\\mine"', "in single quotes"),
        ('out: "C:\\Users"', "in single quotes"),
        ("optimizer: {lr: 1}", r"Did you mean learning_rate\?"),
        ("steps: 1\x1a", "control character U.001A"),
        ("---\nsteps: 1", "a single document"),
        ("steps: !!str 5", "Remove the tag"),
        ("out: !!python/name:os.getcwd a", "the tag !!python/name:os.getcwd is not allowed"),
        ("model: !!python/object:os.PathLike {layers: 2}", "the tag !!python/object:os.PathLike"),
        ("!include steps: 1", "the tag !include is not allowed"),
        ("model: {<<: {layers: 2}}", "merge keys"),
        ("data: &a [*a]", r"the alias \*a lies within itself"),
        ("model: *a", "undefined alias"),
        pytest.param(f"data: {BOMB}", "not a list", id="bomb"),
        pytest.param(f"? {BOMB}\n: 1", "name must be a word, not a list", id="bomb as a key"),
        pytest.param("data: [&a a" + ", *a" * 101 + "]", "at most 100 aliases", id="aliases"),
        pytest.param("data: " + "[" * 10**5, "at most 100 levels of nesting", id="deep"),
        pytest.param("data: [" + "a," * 10**5, "at most 20,000 names and values", id="wide"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(changes, text, message):
    line = 3 if message.startswith("Line 2") else 2
    with pytest.raises(ValueError, match=f"run.yaml, line {line}.*{message}"):
        changes("seed: 1\n" + text)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("steps:100", 1),
        ("steps:100\n\nseed: 1", 1),
        ("steps:100 # a\nseed: 1", 1),
        ("out: a:b\nsteps:100\n\n", 2),
        ("seed: 1\nsteps:100\nout: a", 2),
        ("optimizer:\n  steps:100\nseed: 1", 2),
        ("optimizer:\n  steps:100\n  b1: 0", 2),
        ("seed: 1\noptimizer: {steps:100}", 2),
    ],
)
def test_a_colon_with_no_space_is_named_with_its_line(changes, text, line):
    with pytest.raises(ValueError, match=rf"line {line}\b.*space after the colon of `steps:`"):
        changes(text)


@pytest.mark.parametrize(
    ("text", "message", "override"),
    [
        ("val_fraction: 5", "2: val_fraction must be at least 0 and", "--val-fraction=0"),
        ("optimizer:\n  B2: 2", "3: optimizer.b2 must be at least 0 and", "--optimizer.b2=0"),
        ("optimizer: {clip_norm: 0}", "2: optimizer.clip_norm must", "--optimizer.clip-norm=1"),
        ("model: {dropout: 10}", "2: model.dropout must be", "--model.dropout=0"),
        ("model: {layers: 0}", "2: model.layers must be", "--model.layers=1"),
        ("cluster: {coordinator: a}", "2: cluster.coordinator must be", "--coordinator=a:1"),
        ("lora: {rank: 0}", "2: lora.rank must be at least 1", "--lora.rank=8"),
        ("precision: bf16", "2: Unknown precision 'bf16'", "--precision=fp32"),
    ],
)
def test_a_value_out_of_range_has_its_line_if_it_takes_effect(tmp_path, text, message, override):
    (tmp_path / "run.yaml").write_text("seed: 1\n" + text)
    flags = ["--config", str(tmp_path / "run.yaml")]
    with pytest.raises(ValueError, match=f"run.yaml, line {message}"):
        parse_plan(flags)
    parse_train([*flags, override]).check()


def test_a_bad_flag_is_not_blamed_on_the_file(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text("steps: 5")
    assert run(f"train --config {tmp_path}/run.yaml --steps 0") == 2
    assert "error: --steps must be at least 1" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# steps: 5\n", "---\n"])
def test_a_file_with_no_settings_gets_a_warning(changes, text):
    with pytest.warns(UserWarning, match=r"run\.yaml holds no settings"):
        assert changes(text) == {}


@pytest.mark.parametrize("name", PRESETS)
def test_every_setting_of_a_preset_can_come_from_a_file(tmp_path, name):
    config, nested = preset(name), {}
    for setting, value in flatten(config).items():
        section, _, own = setting.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[own] = value
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(nested))
    base = dataclasses.replace(TrainConfig(), model=type(config.model)())
    assert ConfigFile(tmp_path / "run.yaml").apply(base) == config


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_its_mark(changes, encoding):
    with pytest.raises(ValueError, match=r"run\.yaml, line 1: this looks like UTF-16"):
        changes(CLEAN, encoding)


def test_a_long_list_is_read_and_a_huge_file_is_not(changes):
    shards = [f"/data/corpus/shard-{n:05}.jsonl.gz" for n in range(2000)]
    assert changes("data:\n" + "".join(f"- {x}\n" for x in shards)) == {"data": shards}
    with pytest.raises(ValueError, match="longer than 1,048,576 characters"):
        changes("#" * (2**20 + 1))


def test_the_command_runs_no_tag_and_writes_nothing(tmp_path, capsys):
    config = tmp_path / "run.yaml"
    config.write_text(f"seed: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")
    assert run(f"train --config {config} --out {tmp_path / 'run'}") == 2
    assert f"{config}, line 1: the tag !!python/object/apply" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [config]


def test_flags_and_a_file_spell_numbers_alike(tmp_path):
    (tmp_path / "a").write_text("steps: 10_000\nmask_rate: 1E-2\nout: a\nprecision: FP32")
    flags = parse_train(["--steps=10_000", "--mask-rate=1E-2", "--out=a", "--precision=FP32"])
    assert flags == parse_train(["--config", str(tmp_path / "a")])
    assert (flags.steps, flags.mask_rate, flags.policy.param_dtype) == (10_000, 0.01, "float32")


@pytest.mark.parametrize("flag", ["--optimizer.learning-rate", "--model.init-std"])
@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_flag_that_is_not_finite_is_refused(tmp_path, capsys, flag, value):
    assert run(f"train {flag} {value} --out {tmp_path / 'run'}") == 2
    assert f"not {value}" in capsys.readouterr().err
