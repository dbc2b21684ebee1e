"""The `jaxmp` command."""

import contextlib
import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from jaxmp import __version__
from jaxmp.cli import interrupts
from jaxmp.utils.extras import MissingExtraError
from jaxmp.utils.unprintable import printable

_COMMANDS = {
    "train": "Trains or fine-tunes a GPT, T5 or BERT. With no arguments, a small GPT.",
    "generate": "Generates text with a run, a folder of weights or a Hugging Face model.",
    "export": "Writes a run as a folder that transformers or peft loads.",
    "prepare": "Tokenizes a corpus once, into Megatron's .bin and .idx files.",
    "plan": "Says whether a run will fit, and on which mesh. It needs no GPU.",
    "plot": "Draws the metrics of one or several runs.",
}
_USAGE = "\n".join(
    [
        "usage: jaxmp COMMAND [OPTIONS]\n",
        *(f"  {name:10}{text}" for name, text in _COMMANDS.items()),
        "\n`jaxmp COMMAND --help` lists the options.",
    ]
)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with interrupts.held_back():
            import jax

            from jaxmp.trainer.signals import Stopped
    except KeyboardInterrupt:
        _complain("interrupted.")
        return 130
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
    except Stopped as stop:
        _complain(str(stop))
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
            warnings.showwarning = _show_warning
            with interrupts.held_back():
                module = importlib.import_module(f"jaxmp.cli.{command}")
            module.run(rest)
    except (ValueError, OSError, MissingExtraError, FloatingPointError, MemoryError) as error:
        _complain(f"error: {str(error) or type(error).__name__}")
        return 2
    except KeyboardInterrupt:
        resumes = " The same command resumes from the last checkpoint." * (command == "train")
        _complain(f"interrupted.{resumes}")
        return 130
    return 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _complain(f"warning: {message}")


def _complain(text: str) -> None:
    with contextlib.suppress(OSError):  # A closed pipe must not change the exit status.
        print(f"jaxmp: {printable(text)}", file=sys.stderr, flush=True)
