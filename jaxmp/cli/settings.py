"""Turns a preset, a config file and flags into a run's settings. Each overrides the one before.

The model's flags and many defaults depend on the preset, the pretrained weights and the tokenizer.
So the few flags that choose those are read first, and tyro then parses the whole command line
against the defaults that follow from them.
"""

import contextlib
import dataclasses
import textwrap
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tyro

from jaxmp.checkpoint import run_record, task_file
from jaxmp.checkpoint.pretrained import open_pretrained
from jaxmp.checkpoint.run_record import RunRecord
from jaxmp.cli.command_line import CommandLine
from jaxmp.config import presets
from jaxmp.config.schema import TaskName, TrainConfig, flatten
from jaxmp.config.yaml_file import ConfigFile
from jaxmp.data import indexed_files
from jaxmp.data.sources import Sources, find_sources
from jaxmp.data.tokenizer import named_templates
from jaxmp.mesh import AXES
from jaxmp.models.config import ModelConfig
from jaxmp.models.families import FAMILIES
from jaxmp.models.pretrained import Pretrained
from jaxmp.peft import PTuning
from jaxmp.peft.attach import Kind
from jaxmp.peft.method import methods_of, named, unmergeable
from jaxmp.plan.hardware import H100, Hardware
from jaxmp.tasks.tokenizer_choice import choose_tokenizer, fitted_model
from jaxmp.trainer.fitted_run import CLASSIFIER_SETTINGS, with_usable_batch
from jaxmp.utils import hub
from jaxmp.utils.paths import local_path
from jaxmp.utils.ranges import COUNT


@dataclasses.dataclass(frozen=True)
class _Arguments:
    """Trains or fine-tunes a model. Flags override the config file, which overrides the preset."""

    settings: Annotated[TrainConfig, tyro.conf.arg(name="")]
    preset: Annotated[str | None, tyro.conf.Positional, tyro.conf.arg(metavar="PRESET")] = None
    """One of the presets above, which sets the model and the other flags' defaults."""
    config: Path | None = None
    """A YAML file of settings, named and nested as the flags are."""


@dataclasses.dataclass(frozen=True)
class _PlanArguments(_Arguments):
    """Estimates the memory, traffic and time of `jaxmp train` with the same flags, on a CPU."""

    devices: int | None = None
    """Rank the meshes and ZeRO stages for this many devices. Those that you give stay fixed."""
    document_length: int | None = None
    """With --pack, the usual tokens in a document, beyond which attention does no work."""
    hardware: Annotated[Hardware, tyro.conf.OmitArgPrefixes] = H100
    json: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False
    """Print JSON, with sizes in bytes."""


class PlanRequest(NamedTuple):
    """Holds `jaxmp plan`'s arguments. `given_axes` omits mesh sizes that only the preset sets."""

    config: TrainConfig
    hardware: Hardware
    devices: int | None
    given_axes: dict[str, int]
    zero_stages: tuple[int, ...]
    json: bool
    document_length: int | None


def parse_train(argv: Sequence[str]) -> TrainConfig:
    return parse_run(argv)[0]


def parse_run(argv: Sequence[str]) -> tuple[TrainConfig, frozenset[str]]:
    """Returns the settings, and the names of the defaults that are yet to be fitted to the data."""
    arguments, given = _parse(_Arguments, "jaxmp train", argv)
    config = arguments.settings
    if config.init_from is None or arguments.preset is not None:
        return config, frozenset()
    names = FAMILIES[config.model.family].fitted_settings
    names = (CLASSIFIER_SETTINGS if config.task == "classify" else names) - given
    return with_usable_batch(config, names, config.mesh.data or 1), names


def parse_plan(argv: Sequence[str]) -> PlanRequest:
    arguments, given = _parse(_PlanArguments, "jaxmp plan", argv)
    config = arguments.settings
    sizes = {axis: getattr(config.mesh, axis) for axis in AXES if f"mesh.{axis}" in given}
    axes = {axis: size for axis, size in sizes.items() if size is not None}
    is_fixed = "zero_stage" in given or not config.optimizer.zero
    stages = (config.zero_stage,) if is_fixed else (1, 2, 3)
    if (document := arguments.document_length) is not None:
        COUNT.check("document_length", document, "--document-length")
        if not config.pack:
            raise ValueError("--document-length needs --pack. Add that, or leave it out.")
    hardware, devices = arguments.hardware, arguments.devices
    return PlanRequest(config, hardware, devices, axes, stages, arguments.json, document)


def _parse[A: _Arguments](command: type[A], prog: str, argv: Sequence[str]) -> tuple[A, set[str]]:
    """Returns the arguments, and the names of the settings that a flag or the config file gave."""
    listed = f"Presets: {', '.join(presets.PRESETS)}. The default is {presets.DEFAULT_PRESET}."
    about = f"{command.__doc__}\n\n{textwrap.fill(listed, break_on_hyphens=False)}"

    def run_tyro(args: Sequence[str], defaults: TrainConfig) -> A:
        return tyro.cli(command, args=args, default=command(defaults), prog=prog, description=about)

    line = CommandLine(argv, _defaults_of_all_families(command), presets.PRESETS)
    preset = presets.preset(line.value("preset") or presets.DEFAULT_PRESET)
    # Tyro reports these typos and exits, before any weights are downloaded.
    if line.unknown:
        run_tyro(line.unknown, preset)
    for name, choices in (("peft", Kind), ("task", TaskName)):
        if (value := line.value(name)) not in (None, *typing.get_args(choices)):
            run_tyro([f"--{name}={value}"], preset)

    path = line.value("config")
    file = None if path is None else ConfigFile(local_path(Path(path)))
    defaults = _defaults(preset, line, file)
    arguments = run_tyro(line.words, file.apply(defaults) if file else defaults)
    config = _with_local_paths(arguments.settings)
    config = dataclasses.replace(config, init_from=defaults.init_from)
    if config.chat_template is None and "chat_template" in line.values:
        # Tyro reads None as the default, which is the very template that is not wanted.
        config = dataclasses.replace(config, chat_template=named_templates.NONE)
    if file:
        file.check_values(config)
    given = {*line.values, *(file.names() if file else ())}
    if "keep_best" in given and config.keep_best and not config.validates:
        raise ValueError("--keep-best needs validation. Give --val-data, or a --val-fraction.")
    if config.epochs is not None and "steps" in given:
        if ("steps" in line.values) == ("epochs" in line.values):
            raise ValueError("--steps and --epochs both set the run's length. Give one of them.")
        if "steps" in line.values:  # A flag overrides the config file.
            config = dataclasses.replace(config, epochs=None)
    return dataclasses.replace(arguments, settings=config), given


def _defaults_of_all_families(command: type[_Arguments]) -> dict[str, Any]:
    """Returns a default for each flag that the command may have, named as the flag is."""
    return {
        name.removeprefix("settings.").removeprefix("cluster.").removeprefix("hardware."): default
        for family in FAMILIES.values()
        for name, default in flatten(command(TrainConfig(model=family.config()))).items()
    }


def _defaults(preset: TrainConfig, line: CommandLine, file: ConfigFile | None) -> TrainConfig:
    """Returns the preset, adapted to the pretrained weights and the tokenizer that are given."""
    # The weights may be of another family than the preset, so the model's section has to wait.
    given = _with_inputs(file.apply(preset, skip=["model"]) if file else preset, line)
    base, init_from, preset_name = preset, given.init_from, line.value("preset")
    if init_from is None:
        out = given.out or Path("runs", (preset_name or presets.DEFAULT_PRESET).lower())
    else:
        name = f"{Path(init_from).resolve().name}-{given.peft or 'tuned'}"
        out = given.out or Path("runs", name.lower())
        init_from, pretrained = _pretrained_weights(
            init_from, run_record.resumed(out, given.branch_from)
        )
        base = presets.fine_tuning(pretrained, preset if preset_name else None, given.peft)
        if given.peft and PTuning.kind in given.peft:
            length = (file.apply(base) if file else base).model.sequence_length
            with contextlib.suppress(ValueError):  # Tyro will report a value that is no number.
                length = int(line.value("model.sequence_length") or length)
            base = presets.with_virtual_tokens(base, length)
    given = dataclasses.replace(given, out=out, init_from=init_from, model=base.model)
    base = dataclasses.replace(base, out=out, init_from=init_from, model=_fit_to_tokenizer(given))
    stored = record.settings if (record := run_record.resumed(out, given.branch_from)) else {}
    named = {*line.values, *(file.names() if file else ())}
    if (given.task if "task" in named else stored.get("task")) == "classify":
        is_preset = init_from is None or preset_name is not None
        base = presets.classifying(base, given.peft, is_preset=is_preset)
    if given.val_data or stored.get("val_data"):
        base = presets.with_validation(base)
    return _with_remembered(base, stored, named) if stored else base


def _with_remembered(config: TrainConfig, stored: dict[str, Any], named: set[str]) -> TrainConfig:
    """Keeps a resumed run's origin, epochs, validation, labels and, if none is named, fields."""
    kept = {"prompt_template", *(() if named & {*task_file.FIELDS} else task_file.FIELDS)}
    if "val_data" in named or stored.get("val_data"):  # What was held out stays held out.
        kept.add("val_fraction")
    if "steps" not in named:
        kept.add("epochs")
    changes = {name: stored[name] for name in kept & stored.keys()}
    model = dataclasses.replace(config.model, labels=tuple(stored.get("model.labels", ())))
    val_data = tuple(map(Path, stored.get("val_data", ())))
    origin = Path(stored["branch_from"]) if stored.get("branch_from") else None
    return dataclasses.replace(
        config, model=model, val_data=val_data, branch_from=origin, **changes
    )


def _with_inputs(config: TrainConfig, line: CommandLine) -> TrainConfig:
    """Returns `config` with the flags that choose the weights, the tokenizer and the run."""
    names = {"out", "branch_from", "init_from", "tokenizer", "peft", "task"} & line.values.keys()
    changes: dict[str, Any] = {name: line.value(name) for name in names}
    for name in ("out", "branch_from"):
        if changes.get(name) is not None:
            changes[name] = Path(changes[name])
    for name in {"data", "val_data"} & line.values.keys():
        changes[name] = tuple(map(Path, line.values[name]))
    return _with_local_paths(dataclasses.replace(config, **changes))


def _with_local_paths(config: TrainConfig) -> TrainConfig:
    return dataclasses.replace(
        config,
        out=config.out and local_path(config.out),
        branch_from=config.branch_from and local_path(config.branch_from).absolute(),
        data=tuple(map(local_path, config.data)),
        val_data=tuple(map(local_path, config.val_data)),
        tokenizer=config.tokenizer and local_path(config.tokenizer),
        chat_template=config.chat_template and local_path(config.chat_template),
        init_from=config.init_from and local_path(config.init_from),
    )


def _pretrained_weights(name: str, stored: RunRecord | None) -> tuple[str, Pretrained]:
    """Returns the full name of --init-from, and its model.

    A run that resumes takes the model's settings from its own record, as the source may be gone.
    """
    if stored and stored.settings.get("init_from") in (name, str(Path(name).resolve())):
        return stored.settings["init_from"], stored.pretrained(verify=False)
    pretrained = open_pretrained(name)
    if methods := unmergeable(methods_of(pretrained)):
        raise ValueError(
            f"{name} has {named(methods)}, which cannot be merged into its weights. To train it "
            "further, repeat its command with more --steps. Otherwise start from its base model."
        )
    if stored and stored.methods and not pretrained.misfit(stored.pretrained(verify=False).config):
        pretrained = stored.pretrained(verify=False)  # Its base may have moved, or been exported.
    return hub.absolute_name(name), pretrained


def _fit_to_tokenizer(config: TrainConfig) -> ModelConfig:
    """Returns the model, with room for a tokenizer that is named or comes with weights or data."""
    prepared = [path for path in config.data if path.is_dir() or indexed_files.prefix_of(path)]
    if config.tokenizer is None and config.init_from is None and not prepared:
        return config.model
    sources = find_sources(prepared, exclude=config.out) if prepared else Sources("no data")
    return fitted_model(config, choose_tokenizer(config, sources))
