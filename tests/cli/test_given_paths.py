"""Paths that name no folder as they stand: the ~ that a shell leaves in `--out=~/x`, and URLs."""

import os
import shutil

import pytest

import jaxmp
from bare_models import abstract_step, numbered
from commands import FIXTURES, run
from helpers import PEERS
from jaxmp.cli.settings import parse_plan, parse_train


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert not (tmp_path / "work/~").exists()


def test_train_and_plan(home):
    (home / "run.yaml").write_text("tokenizer: ~/tokenizer")
    shutil.copytree(PEERS / "tokenizer", home / "tokenizer")
    flags = ["--config=~/run.yaml", "--out=~/x", "--data", "~/a", "b~"]
    config = parse_train(flags)
    assert config == parse_plan(flags).config
    assert (config.out, config.tokenizer) == (home / "x", f"{home}/tokenizer")
    assert list(map(str, config.data)) == [f"{home}/a", "b~"]


def test_prepare_and_plot(home):
    shutil.copy(FIXTURES / "text.txt", home / "a")
    assert run("prepare --data=~/a --out=~/x") == 0
    assert (home / "x.bin").is_file()
    (home / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n')
    assert run("plot ~ --out=~/x.svg") == 0
    assert (home / "x.svg").is_file()


@pytest.mark.parametrize(
    "command",
    [
        *(f"train --{name}=" for name in ("out", "data", "config", "tokenizer", "init-from")),
        *(f"export a b --{name}=" for name in ("tokenizer", "base")),
        *(f"generate a --prompt b --{name}=" for name in ("tokenizer", "base")),
        *("export a ", "generate --prompt a ", "prepare a --out b --tokenizer="),
    ],
)
def test_a_home_that_does_not_exist_is_refused(home, capsys, command):
    assert run(f"{command}~no-such-user/x") == 2
    assert "starts with ~no-such-user, which is no user's home" in capsys.readouterr().err


def test_a_file_whose_name_starts_with_a_tilde_is_itself(home):
    (draft := home.parent / "work/~draft.txt").write_text("a")
    assert parse_train(["--data", draft.name]).data == (draft,)


def test_checkpoints_go_to_the_home_too(home):
    with jaxmp.Checkpoints("~/saved", step := abstract_step(w=(2,))) as checkpoints:
        checkpoints.save(numbered(step, 1))
    assert (home / "saved/1").is_dir()


@pytest.mark.parametrize(
    "command",
    [
        *(f"train --{name}=" for name in ("out", "data", "config", "tokenizer", "init-from")),
        *(f"prepare {FIXTURES / 'text.txt'} --out=", "prepare --out=a ", "plan --data="),
        *(f"export {FIXTURES / 'run-v3'} ", "generate --prompt a ", "plot ", "plot a --out="),
    ],
)
@pytest.mark.parametrize("url", ["gs://bucket/run", "S3://bucket/run"])
def test_a_url_is_refused_by_every_command(home, capsys, command, url):
    assert run(command + url) == 2
    assert f"{url} is a URL, and only file system paths work" in capsys.readouterr().err
    assert not os.listdir()


@pytest.mark.parametrize(
    "use",
    [
        lambda url: jaxmp.Checkpoints(url, None),
        lambda url: jaxmp.save_pretrained(jaxmp.open_pretrained(PEERS / "gpt"), url),
        jaxmp.load_pretrained,
        jaxmp.load_tokenizer,
    ],
)
def test_a_url_is_refused_by_every_function(home, use):
    with pytest.raises(ValueError, match="az://bucket/x is a URL"):
        use("az://bucket/x")
    assert not os.listdir()


def test_a_url_in_a_config_file_is_refused_with_the_folder_that_it_once_made(home, capsys):
    (home / "run.yaml").write_text("out: gs://bucket/run")
    os.mkdir("gs:")
    assert run("train --config ~/run.yaml") == 2
    assert f"give {os.getcwd()}/gs:/bucket/run" in capsys.readouterr().err
