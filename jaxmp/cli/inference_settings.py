"""Defines the flags that `jaxmp eval` and `jaxmp predict` share, and makes settings of them."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import tyro

from jaxmp.checkpoint import task_file
from jaxmp.config.schema import Share, TaskName, TrainConfig, flag, flatten
from jaxmp.config.sections import ClusterConfig, Devices, MeshConfig
from jaxmp.models.config import settings_in
from jaxmp.models.pretrained import Pretrained
from jaxmp.peft.method import methods_of, named
from jaxmp.utils.ranges import Count, check_ranges

_USUAL_LENGTH = 1024
_PASSED_ON = (*task_file.FIELDS, "prompt_template", "chat_template", "precision", "zero_stage")


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    """What may differ from the source's own settings."""

    sequence_length: Count | None = None
    """Most tokens in a sequence. By default a run's own, or the model's up to 1024."""
    labels: tuple[str, ...] = ()
    """The labels among which a language model chooses. By default its run's, or those of --data."""


@dataclasses.dataclass(frozen=True)
class Flags:
    """The model, the data and the devices. A run or its export remembers its task and fields."""

    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """A run, a folder of Hugging Face weights, or a hub name."""
    data: tuple[Path, ...]
    """Files of text, records or tables, plain or compressed, and folders of them."""
    checkpoint: str = "newest"
    """Which of a run's checkpoints to take: newest, best, or a step."""
    task: TaskName | None = None
    """By default the source's own. With classify, a language model scores the labels' words."""
    text_field: str | None = None
    """The field or column of a record that holds its text or its messages."""
    input_field: str | None = None
    """The field or column that holds a pair's input."""
    output_field: str | None = None
    """The field or column that holds a pair's output."""
    label_field: str | None = None
    """The field or column that holds a record's label."""
    second_text_field: str | None = None
    """The field or column that holds the second text of a record to classify."""
    prompt_template: str | None = None
    """What precedes a label's words, with {text} and any {second}."""
    chat_template: tyro.conf.DisallowNone[str | None] = None
    """A Jinja file, "chatml", "none", or a model with a template. By default the tokenizer's."""
    max_tokens: Count | None = None
    """The most tokens to generate for a record. By default 256, or enough for an exact match."""
    tokenizer: str | None = None
    """A hub name, a folder, or bytes. The default is the source's tokenizer."""
    base: str | None = None
    """Where the base of a --peft run or an adapter is now, if it has moved."""
    precision: str = "fp32"
    """The precision recipe. On a GPU, bf16-O2 is several times as fast."""
    global_batch: Count | None = None
    """Sequences at a time, over all devices. By default 32 to classify, and otherwise 8."""
    micro_batch: Count | None = None
    """Sequences at a time on one data-parallel rank."""
    zero_stage: int = 1
    """With 3, the data ranks shard the weights."""
    memory_fraction: Share | None = None
    """The share of each GPU's memory that JAX takes."""
    cpu_devices: Devices | None = None
    """Run on this many virtual CPU devices."""
    model: ModelFlags = ModelFlags()
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    cluster: tyro.conf.OmitArgPrefixes[ClusterConfig] = dataclasses.field(
        default_factory=ClusterConfig
    )

    def check(self) -> None:
        check_ranges(self, label=flag)
        for name in ("model", "mesh", "cluster"):
            check_ranges(getattr(self, name), f"{name}.", label=flag)
        self.cluster.check()
        if not self.data:
            raise ValueError("--data has no path after it. Give files or folders.")


def settings_for(flags: Flags, pretrained: Pretrained, remembered: dict[str, Any]) -> TrainConfig:
    """Returns the source's settings as a run's. The flags override what it has `remembered`."""
    model, methods = pretrained.config, methods_of(pretrained)
    own_task: Any = remembered.get("task") or ("classify" if model.labels else "language-model")
    if (task := flags.task or own_task) != own_task:
        remembered = {name: x for name, x in remembered.items() if name.endswith("_length")}
    if task != "classify" and (flags.text_field or flags.input_field or flags.output_field):
        # These choose between a text and a pair, so they replace the run's together.
        remembered = {name: x for name, x in remembered.items() if name not in task_file.FIELDS}
    settings: dict[str, Any] = {
        "model.sequence_length": min(model.sequence_length, _USUAL_LENGTH),
        "model.labels": model.labels if task == "classify" else (),
    }
    settings |= remembered | {name: x for name, x in flatten(flags).items() if x not in (None, [])}
    others = {name: settings[name] for name in _PASSED_ON if name in settings}
    if methods:
        others["peft"] = named(methods)
        others |= {x.kind: x for x in methods if vars(x)}  # IA3 has no settings.
    config = TrainConfig(
        task=task,
        init_from=pretrained.name,
        model=dataclasses.replace(model, **settings_in("model", settings)),
        pack=task != "classify" and model.architecture == "decoder",
        global_batch=flags.global_batch or (32 if task == "classify" else 8),
        micro_batch=flags.micro_batch,
        mesh=flags.mesh,
        cluster=flags.cluster,
        **others,
    )
    _check_labels(config, pretrained)
    return config


def _check_labels(config: TrainConfig, pretrained: Pretrained) -> None:
    name, labels = pretrained.name, config.model.labels
    if config.task == "classify" and config.model.architecture == "encoder":
        if not pretrained.config.labels:
            raise ValueError(
                f"{name} has no head for labels. Train one with `jaxmp train --task classify`."
            )
        if labels != pretrained.config.labels:
            raise ValueError(f"The head of {name} fixes its labels. Leave --model.labels out.")
    if len(labels) == len(pretrained.config.labels) == 1:
        raise ValueError(
            f"{name} has only the label {labels[0]!r} to choose from, as a model that ranks or "
            "regresses has. Use a classifier with two or more."
        )
