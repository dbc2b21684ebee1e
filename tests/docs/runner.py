"""Runs a page's fenced blocks in the working folder. See docs/development.md."""

import argparse
import contextlib
import io
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import jax

from docs import outputs, stand_ins
from docs.pages import ROOT, blocks
from jaxmp.checkpoint import run_record
from jaxmp.cli import main
from jaxmp.cli.settings import parse_train

_GPUS_A_HOST = 8


def run_page(page):
    namespace, config = {"__name__": "__manual__"}, None
    with jax.set_mesh(None):  # Also undoes a snippet's own set_mesh.
        for block in map(stand_ins.first_mesh_alone, blocks(page)):
            config = block.text if block.language == "yaml" else config
            printed = io.StringIO()
            try:
                with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                    _run_block(block, page, namespace, config)
                if block.output is not None:
                    is_real = block.language == "python" or "jaxmp train" not in block.text
                    outputs.check(block.output, printed.getvalue(), same_numbers=is_real)
            except BaseException as error:
                error.add_note(f"In the block at {page}:{block.line}\n{printed.getvalue()}")
                raise


def _run_block(block, page, namespace, config):
    match block.language:
        case "python":
            exec(compile("\n" * block.line + block.text, page, "exec"), namespace)
        case "sh":
            for line in block.text.replace("\\\n", " ").splitlines():
                _shell(line, config)
        case "bash":
            _batch_script(block.text, config)
        case "yaml":
            _yaml(block.text)
        case "jsonl":
            _json_lines(block)
        case "text":
            raise AssertionError("A text block is output, but nothing before this one prints it.")
        case other:
            raise AssertionError(f"No runner for a block in {other!r}.")


def _batch_script(text, config):
    """Runs a Slurm script with stand-ins for its commands, and then the line that `srun` got."""
    for status, requeues in ((0, False), (2, False), (124, True)):
        fakes = f'srun() {{ echo srun "$@"; return {status}; }}; scontrol() {{ echo "$@"; }}\n'
        variables = os.environ | {"SLURM_JOB_ID": "7"}
        done = subprocess.run(["bash", "-c", fakes + text], env=variables, capture_output=True)
        line, *others = done.stdout.decode().splitlines()
        assert (done.returncode, others) == (status, ["requeue 7"] * requeues), done.stderr
    _shell(line, config)


def _yaml(text):
    Path("block.yaml").write_text(text)
    parse_train(["--config", "block.yaml"]).check()


def _json_lines(block):
    Path("block.jsonl").write_text(block.text)
    template = ["--chat-template", "chatml"] if '"messages"' in block.text else []
    _succeed(["prepare", "block.jsonl", "--out", f"block-{block.line}", *template])


def _shell(line, config):
    """`config` is the page's latest YAML block, which becomes the file that --config names."""
    words = shlex.split(line, comments=True)
    assert not any(re.fullmatch(r"[|&;<>]+|.*[$`*].*", word) for word in words), (
        f"The runner has no shell for: {line}"
    )
    # An absolute path moves into the working folder.
    words = [word.lstrip("/") for word in words]
    if "--config" in words and config is not None:
        Path(words[words.index("--config") + 1]).write_text(config)
    with mock.patch.dict(os.environ), jax.set_mesh(None):
        while words and re.match(r"[A-Z_]+=", words[0]):
            name, value = words.pop(0).split("=", 1)
            os.environ[name] = value
        if words:
            assert words[0] in _COMMANDS, f"No runner for the command: {line}"
            _COMMANDS[words[0]](words[1:])


def _succeed(arguments):
    try:
        status = main(arguments)
    except SystemExit as stop:  # After --help, or a flag that does not parse.
        status = stop.code
    assert status == 0, f"jaxmp {shlex.join(arguments)} ended with {status}."


def _jaxmp(arguments, devices=None):
    """`devices` are those that a launcher gives."""
    if arguments[0] != "train" or "--help" in arguments:
        return _succeed(arguments)
    if "--branch-from" in arguments:  # The tiny run has not come as far as the page's.
        run = Path(arguments[place := arguments.index("--branch-from") + 1]).parents[1]
        arguments[place] = f"{run}/checkpoints/{run_record.newest_step(run)}"
    config = parse_train(arguments[1:])
    config.check()
    mesh, cluster = config.mesh, config.cluster
    replica = mesh.tensor * mesh.pipeline
    if cluster.coordinator:
        assert None not in (cluster.num_processes, cluster.process_id), "A cluster flag is missing."
        own = config.cpu_devices or len(cluster.local_devices) or _GPUS_A_HOST
        devices = cluster.num_processes * own
    devices = devices or config.cpu_devices or (mesh.data or 1) * replica
    assert devices % (replica * (mesh.data or 1)) == 0, f"The mesh does not fit {devices} devices."
    config.microbatches(mesh.data or devices // replica)
    before = run_record.newest_step(config.out) or 0
    _succeed([*arguments, *stand_ins.tiny_flags(config, devices)])
    last = json.loads((config.out / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] > before, "It took no step."
    assert last["loss"] is not None, "The loss is not finite."
    return None


def _launcher(*counts, others=()):
    """The product of the options `counts` is the number of processes, each with one GPU."""

    def launch(words):
        start, devices = words.index("jaxmp"), 1
        options = dict(zip(words[:start:2], words[1:start:2], strict=True))
        for name in counts:
            devices *= int(options.pop(name))
        assert set(options) <= set(others), f"Unknown options of the launcher: {options}"
        _jaxmp(words[start + 1 :], devices)

    return launch


def _make(arguments):
    subprocess.run(["make", "-n", *arguments], cwd=ROOT, check=True, capture_output=True)


def _pip(arguments):
    extras = re.fullmatch(r"install \.\[(.*)\]", " ".join(arguments))
    assert extras, 'Only pip install ".[EXTRAS]" is known.'
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(extras[1].split(",")) <= set(project["optional-dependencies"]), "No such extra."


class _ParsedError(Exception):
    pass


def _script(words):
    """A benchmark runs until it has parsed its arguments."""
    script, arguments = ROOT / words[0], words[1:]
    assert script.parent == ROOT / "benchmarks", f"No runner for the script {words[0]}."
    if "ArgumentParser" not in script.read_text():
        assert not arguments, f"{words[0]} takes no arguments."
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse(parser, arguments)
        raise _ParsedError

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(sys, "argv", words),
        contextlib.suppress(_ParsedError),
    ):
        runpy.run_path(str(script), run_name="__main__")


def _source(arguments):
    assert arguments == [".venv/bin/activate"], "Only the Makefile's environment is known."


def _tensorboard(arguments):
    flag, folder = arguments
    assert flag == "--logdir", "Only tensorboard --logdir is known."
    written = [path.name for path in Path(folder).rglob("*")]
    assert any(re.search(r"tfevents|\.xplane\.pb", name) for name in written), "Nothing to show."


_COMMANDS = {
    "jaxmp": _jaxmp,
    "srun": _launcher("--nodes", "--ntasks-per-node", others=["--gpus-per-node"]),
    "mpirun": _launcher("-np"),
    "make": _make,
    "pip": _pip,
    "python": _script,
    "source": _source,
    "tensorboard": _tensorboard,
}
