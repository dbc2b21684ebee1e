"""Runs the `jaxmp` command, and turns its errors into a message and an exit status."""

import contextlib
import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from jaxmp import __version__
from jaxmp.cli import interrupts
from jaxmp.cli.command_line import refuse_repeated_paths
from jaxmp.utils.extras import MissingExtraError
from jaxmp.utils.unprintable import printable

_COMMANDS = {
    "train": "Trains or fine-tunes a model. With no arguments, it trains a small GPT.",
    "eval": "Measures a model on held-out data: its loss, and accuracy or perplexity.",
    "predict": "Writes a model's label or generated text for each record, as JSON Lines.",
    "generate": "Generates text or chats, with a run, a folder of weights or a Hugging Face model.",
    "export": "Writes a run as a folder that Hugging Face's transformers or peft can load.",
    "prepare": "Tokenizes a corpus once, into Megatron's .bin and .idx files.",
    "plan": "Estimates whether a run will fit, on which mesh, and its time. It needs no GPU.",
    "plot": "Plots the metrics of one or more runs.",
}
_PARSE_THEIR_ARGV = ("train", "plan")  # Their flags depend on the preset.
_LISTING = "".join(f"  {name:10}{text}\n" for name, text in _COMMANDS.items())
_USAGE = f"usage: jaxmp COMMAND [OPTIONS]\n\n{_LISTING}\n`jaxmp COMMAND --help` lists the options."


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with interrupts.held_back():
            import jax

            from jaxmp.trainer.signals import Stopped
    except KeyboardInterrupt:
        _to_stderr("interrupted.")
        return 130
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
    except Stopped as stop:
        _to_stderr(str(stop))
        return stop.exit_status
    except Exception:
        if not jax.distributed.is_initialized():
            raise
        traceback.print_exc()
        status = 1
    if status and jax.distributed.is_initialized():
        # An orderly exit would wait for the other processes, while they wait for this one.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    return status


def _run(argv: Sequence[str]) -> int:
    command, *rest = argv or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else _USAGE)
        return 0
    try:
        if command not in _COMMANDS:
            raise ValueError(f"Unknown command {command!r}.\n{_USAGE}")
        with warnings.catch_warnings(), interrupts.repeated_if_dropped():
            warnings.showwarning = lambda message, *_, **__: _to_stderr(f"warning: {message}")
            with interrupts.held_back():
                module = importlib.import_module(f"jaxmp.cli.{command}")
                import tyro
            if command in _PARSE_THEIR_ARGV:
                module.command(rest)
            else:
                refuse_repeated_paths(rest)
                tyro.cli(module.command, args=rest, prog=f"jaxmp {command}")
    except (ValueError, OSError, MissingExtraError, FloatingPointError, MemoryError) as error:
        _to_stderr(f"error: {str(error) or type(error).__name__}")
        return 2
    except KeyboardInterrupt:
        resumes = " The same command resumes from the last checkpoint."
        _to_stderr(f"interrupted.{resumes}" if command == "train" else "interrupted.")
        return 130
    return 0


def _to_stderr(text: str) -> None:
    with contextlib.suppress(OSError):  # A closed pipe must not change the exit status.
        print(f"jaxmp: {printable(text)}", file=sys.stderr, flush=True)
