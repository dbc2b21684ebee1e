"""Turns a preset, a config file and flags into a run's settings."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import tyro

from jaxmp.checkpoint import run_record
from jaxmp.checkpoint.pretrained import open_pretrained
from jaxmp.config import presets
from jaxmp.config.schema import MeshConfig, TrainConfig, flag, flatten
from jaxmp.config.yaml_file import check_file_values, read_config
from jaxmp.data import indexed_files
from jaxmp.data.sources import Sources, find_sources
from jaxmp.mesh import AXES
from jaxmp.models import BERTConfig, GPTConfig, T5Config
from jaxmp.models.pretrained import Pretrained
from jaxmp.peft import PTuning
from jaxmp.peft.method import methods_of, named, unmergeable
from jaxmp.plan.hardware import Hardware
from jaxmp.tasks.tokenizer_choice import choose_tokenizer, fitted_model
from jaxmp.utils import hub
from jaxmp.utils.paths import local_path

_NOT_GIVEN = -sys.maxsize


@dataclasses.dataclass(frozen=True)
class _Arguments:
    """Trains a GPT, T5 or BERT. Flags override the config file, which overrides the preset."""

    settings: Annotated[TrainConfig, tyro.conf.arg(name="")]
    preset: Annotated[str | None, tyro.conf.Positional, tyro.conf.arg(metavar="PRESET")] = None
    """gpt-tiny (the default), gpt2-124m, gpt-1.3b, gpt3-175b, t5-tiny, t5-220m, t5-41b, bert-tiny
    or bert-base."""
    config: Path | None = None
    """A YAML file of settings, named and nested as the flags are."""


@dataclasses.dataclass(frozen=True)
class _PlanArguments(_Arguments):
    """Says what `jaxmp train` would hold and send with the same settings. It needs no GPU."""

    devices: int | None = None
    """Rank the meshes of this many devices. An axis whose size is given keeps it."""
    hardware: Annotated[Hardware, tyro.conf.OmitArgPrefixes] = dataclasses.field(
        default_factory=Hardware
    )
    json: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False
    """Print JSON, with sizes in bytes."""


class PlanRequest(NamedTuple):
    config: TrainConfig
    hardware: Hardware
    devices: int | None
    given_axes: dict[str, int]
    """The sizes that flags or the config file set, as opposed to the preset."""
    json: bool


@dataclasses.dataclass(frozen=True)
class _AnyModel(GPTConfig, T5Config, BERTConfig):  # type: ignore[misc]
    """Takes any family's flags, while the family is not yet known."""


def parse_train(argv: Sequence[str]) -> TrainConfig:
    return _resolve(_Arguments, "jaxmp train", argv)[0].settings


def parse_plan(argv: Sequence[str]) -> PlanRequest:
    arguments, mesh = _resolve(_PlanArguments, "jaxmp plan", argv)
    axes = {axis: size for axis in AXES if (size := getattr(mesh, axis)) not in (_NOT_GIVEN, None)}
    return PlanRequest(
        arguments.settings, arguments.hardware, arguments.devices, axes, arguments.json
    )


def _resolve[A: _Arguments](kind: type[A], prog: str, argv: Sequence[str]) -> tuple[A, MeshConfig]:
    """The arguments, and the mesh as it is given without the preset."""
    _check_data_flag(argv)

    def parse(argv: Sequence[str], settings: TrainConfig) -> A:
        return _with_homes(tyro.cli(kind, args=argv, default=kind(settings), prog=prog))

    # The first pass finds the preset, the file and the weights, which give the second its defaults.
    unknown = TrainConfig(model=_AnyModel(), mesh=MeshConfig(None, _NOT_GIVEN, _NOT_GIVEN))
    argv = _with_preset_first(argv, unknown)
    quiet = [argument for argument in argv if argument not in ("-h", "--help")]
    chosen = parse(quiet, unknown)

    def with_settings(base: TrainConfig, argv: Sequence[str] = quiet) -> A:
        from_file = base if chosen.config is None else read_config(chosen.config, base)
        return parse(argv, from_file)

    given = chosen.settings if chosen.config is None else with_settings(unknown).settings
    name = chosen.preset or presets.DEFAULT_PRESET
    base, init_from = presets.preset(name), given.init_from
    if init_from is not None:
        name = f"{Path(init_from).resolve().name}-{given.peft or 'tuned'}"
    out = given.out or Path("runs", name.lower())
    if init_from is not None:
        init_from, pretrained = _first_weights(init_from, out)
        base = presets.fine_tuning(pretrained, base if chosen.preset else None, given.peft)
        if given.peft and PTuning.kind in given.peft:
            length = with_settings(base).settings.model.sequence_length
            base = presets.with_virtual_tokens(base, length)
    base = _with_room_for_tokenizer(base, dataclasses.replace(given, out=out, init_from=init_from))
    arguments = with_settings(dataclasses.replace(base, out=out), argv)
    config = dataclasses.replace(arguments.settings, init_from=init_from)
    if chosen.config is not None:
        check_file_values(chosen.config, config)
    return dataclasses.replace(arguments, settings=config), given.mesh


def _with_preset_first(argv: Sequence[str], settings: TrainConfig) -> Sequence[str]:
    """Moves a preset to the front if a flag of several values would take it for one more.

    The first value of a flag is never the preset, and neither is a value if the command names a
    preset elsewhere.
    """
    defaults = {flag(name): value for name, value in flatten(settings).items()}
    option, has_value, swallowed = "", True, []
    for place, word in enumerate(argv):
        if word.startswith("--") or word == "-h":
            option, equals, _ = word.replace("_", "-").partition("=")
            is_switch = isinstance(defaults.get(option.replace("no-", "", 1)), bool)
            has_value = bool(equals) or is_switch or option in ("--", "--json", "-h", "--help")
            continue
        if has_value and word.lower() in presets.PRESETS:
            if not isinstance(defaults.get(option), list):
                return argv
            swallowed.append((place, option))
        has_value = True
    if not swallowed:
        return argv
    place, option = swallowed[-1]
    name = argv[place]
    if Path(name).exists() and option.endswith("data"):
        raise ValueError(
            f"{name} after {option} is both a preset and a path. For the preset, put it before the "
            f"flags. For the path, write ./{name}."
        )
    return [name, *argv[:place], *argv[place + 1 :]]


def _with_homes[A: _Arguments](arguments: A) -> A:
    given, file = arguments.settings, arguments.config
    settings = dataclasses.replace(
        given,
        out=given.out and local_path(given.out),
        data=tuple(map(local_path, given.data)),
        tokenizer=given.tokenizer and local_path(given.tokenizer),
        init_from=given.init_from and local_path(given.init_from),
    )
    return dataclasses.replace(arguments, settings=settings, config=file and local_path(file))


def _first_weights(name: str, out: Path) -> tuple[str, Pretrained]:
    """A folder is named by its whole path. A run that began with them holds their settings."""
    path, stored = Path(name).resolve(), run_record.find(out)
    stored = stored if run_record.has_checkpoint(out) else None
    if stored and stored.settings.get("init_from") in (name, str(path)):
        return stored.settings["init_from"], stored.pretrained(verify=False)
    pretrained = open_pretrained(name)
    if methods := unmergeable(methods_of(pretrained)):
        raise ValueError(
            f"{name} has {named(methods)}, which cannot be merged into first weights. To train it "
            "further, repeat its command with more --steps. Otherwise start from its base."
        )
    if stored and stored.methods and not pretrained.misfit(stored.pretrained(verify=False).config):
        pretrained = stored.pretrained(verify=False)  # Its base may have moved, or been exported.
    return hub.whole_name(name), pretrained


def _with_room_for_tokenizer(base: TrainConfig, given: TrainConfig) -> TrainConfig:
    """Grows the vocabulary to hold the tokenizer that is named, or comes with weights or data."""
    prepared = [path for path in given.data if path.is_dir() or indexed_files.prefix_of(path)]
    if given.tokenizer is None and given.init_from is None and not prepared:
        return base
    sources = find_sources(prepared, exclude=given.out) if prepared else Sources("no data")
    given = dataclasses.replace(given, model=base.model)
    return dataclasses.replace(base, model=fitted_model(given, choose_tokenizer(given, sources)))


def _check_data_flag(argv: Sequence[str]) -> None:
    if sum(argument.partition("=")[0] == "--data" for argument in argv) > 1:
        raise ValueError("--data is given more than once. List all the paths after one --data.")
    if "--data" in argv and [*argv, "--"][argv.index("--data") + 1].startswith("--"):
        raise ValueError(
            "--data has no path after it. Give text files or folders, or leave it out."
        )
