"""The `jaxmp` command."""

import dataclasses
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import jax
import tyro

from jaxmp import __version__
from jaxmp.training import cluster, presets
from jaxmp.training.config import TrainConfig
from jaxmp.training.config_file import read_config

_USAGE = """\
usage: jaxmp train [PRESET] [OPTIONS]

Trains a GPT on text. With no arguments, a small one on Python's standard library.
`jaxmp train --help` lists the options."""


@dataclasses.dataclass(frozen=True)
class _TrainArguments:
    """Trains a GPT on text. Flags override the config file, which overrides the preset."""

    settings: Annotated[TrainConfig, tyro.conf.arg(name="")]
    preset: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="PRESET")] = (
        presets.DEFAULT_PRESET
    )
    """gpt-tiny, gpt2-124m or gpt-1.3b."""
    config: Path | None = None
    """A YAML file of settings, named and nested as the flags are."""


def parse_train(argv: Sequence[str]) -> TrainConfig:
    def parse(settings: TrainConfig) -> _TrainArguments:
        default = _TrainArguments(settings)
        return tyro.cli(_TrainArguments, args=argv, default=default, prog="jaxmp train")

    if sum(argument.partition("=")[0] == "--data" for argument in argv) > 1:
        raise ValueError("--data is given more than once. List all the paths after one --data.")
    if "--data" in argv and [*argv, "--"][argv.index("--data") + 1].startswith("--"):
        raise ValueError(
            "--data has no path after it. Give text files or folders, or leave it out."
        )
    # The first pass finds the preset and the file, which give the second its defaults.
    named = argv[0] if argv and argv[0] in presets.PRESETS else presets.DEFAULT_PRESET
    chosen = parse(presets.preset(named))
    base = presets.preset(chosen.preset)
    base = dataclasses.replace(base, out=Path("runs", chosen.preset.lower()))
    return parse(base if chosen.config is None else read_config(chosen.config, base)).settings


def train(argv: Sequence[str]) -> None:
    config = parse_train(argv)
    config.check()
    if config.cpu_devices is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", config.cpu_devices)
    cluster.join(config.cluster)

    from jaxmp.training.loop import Trainer  # Here, so that --help does not wait for Orbax.

    Trainer(config).run()


def main(argv: Sequence[str] | None = None) -> int:
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
    except Exception:
        if not jax.distributed.is_initialized():
            raise
        traceback.print_exc()
        status = 1
    if status and jax.distributed.is_initialized():
        # An orderly exit would wait for the other processes, while they wait for this one.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _run(argv: Sequence[str]) -> int:
    command, *rest = argv or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else _USAGE)
        return 0
    try:
        if command != "train":
            raise ValueError(f"Unknown command {command!r}.\n{_USAGE}")
        train(rest)
    except (ValueError, OSError) as error:
        print(f"jaxmp: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(
            "jaxmp: interrupted. The same command resumes from the last checkpoint.",
            file=sys.stderr,
        )
        return 130
    return 0
