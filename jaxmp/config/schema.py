"""Defines a run's settings. The flags, their help and the config files derive from these classes.

The docstring under a field is its flag's help text, and the `Range` in its type is its valid range.
"""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from jaxmp.config.sections import (
    ClusterConfig,
    Devices,
    Dtype,
    HostCount,
    MeshConfig,
    NonNegative,
    OptimizerConfig,
)
from jaxmp.config.size_limits import check_arrays
from jaxmp.engine.pipeline.stages import divide_model
from jaxmp.models.config import ModelConfig
from jaxmp.models.families import DEFAULT_FAMILY, FAMILIES
from jaxmp.parallel.collectives import check_sequence_length
from jaxmp.peft import Adapters, LoRA, PTuning
from jaxmp.peft.attach import Kind, read_methods
from jaxmp.peft.method import Method
from jaxmp.policy import Policy
from jaxmp.utils import nearest
from jaxmp.utils.ranges import (
    ZERO_STAGE,
    Count,
    Index,
    Positive,
    Range,
    SettingError,
    check_ranges,
)

TaskName = Literal["language-model", "classify"]
Share = Annotated[float, Range(above=0, below=1)]

# With at least this many, the pipeline bubble takes less than a fifth of a step.
_MICROBATCHES_PER_RANK = 4
# The fewest tokens from which each architecture's objective can make a sample.
_SHORTEST_TEXT = {"decoder": 1, "encoder-decoder": 3, "encoder": 5}
_ONLY_TO_CLASSIFY = ("label_field", "second_text_field", "prompt_template", "model.labels")
_NOT_TO_CLASSIFY = ("input_field", "output_field", "chat_template", "pack", "data_weights")


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The training run. Repeat a command with the same --out to resume it."""

    out: Path | None = None
    """The run's folder. By default runs/PRESET; with --init-from, runs/NAME-tuned or NAME-PEFT."""
    steps: HostCount = 1000
    """Total steps, with those before a resume. Fine-tuning a Llama on little data takes fewer."""
    epochs: Annotated[float, Range(above=0, at_most=10**6)] | None = None
    """Train for this many passes over the data, in place of --steps."""
    task: TaskName = "language-model"
    """Learn to write the data's text, outputs or answers, or to predict its records' labels."""
    data: tuple[Path, ...] = ()
    """Text, records, tables, folders or .bin/.idx files. By default Python's standard library."""
    data_weights: tuple[NonNegative, ...] = ()
    """Blend the paths of --data as corpora, with these shares of the samples: one for each."""
    val_data: tuple[Path, ...] = ()
    """Validate on these, in place of a held-out part of --data."""
    text_field: str | None = None
    """The field or column of a record that holds its text or its messages."""
    input_field: str | None = None
    """The field or column that holds a pair's input, if it has none of the usual names."""
    output_field: str | None = None
    """The field or column that holds a pair's output, if it has none of the usual names."""
    label_field: str | None = None
    """The field or column that holds a record's label, if it has none of the usual names."""
    second_text_field: str | None = None
    """The field or column that holds the second text of a record to classify."""
    prompt_template: str | None = None
    """What precedes a label's words, with {text} and any {second}. BERT has a head instead."""
    chat_template: str | None = None
    """A Jinja file, "chatml", "none", or a model with a template. By default the tokenizer's."""
    pack: bool = False
    """Fill each sequence with whole samples or with documents, which do not see each other."""
    tokenizer: str | None = None
    """A hub name, a folder or "bytes". By default from --init-from or prepared data, else bytes."""
    init_from: str | None = None
    """Pretrained weights, which also set the model's size: a hub name, a model folder or a run."""
    branch_from: Path | None = None
    """Go on from another run's RUN/checkpoints/STEP, with its optimizer state and data position."""
    new_phase: bool = False
    """Let a resumed run or a branch change its --data-weights or its batch, or add a corpus."""
    peft: Kind | None = None
    """Freeze the pretrained weights, and train only the parameters that this method adds."""
    mask_rate: Annotated[float, Range(at_least=0.001, at_most=0.9)] = 0.15
    """Fraction of the tokens that are masked, in span corruption (T5) and masked LM (BERT)."""
    mean_span: Annotated[float, Range(at_least=1, at_most=1000)] = 3.0
    """Mean length of a masked span, in span corruption."""
    seed: Index = 0
    """Random seed for the initial weights, the data order and dropout."""
    precision: str = "bf16-O2"
    """fp32, bf16-O1, bf16-O2, fp16-O1, fp16-O2 or fp8. O1 has fp32 parameters, and O2 16-bit ones.
    fp8 is bf16-O2 with the blocks' matmuls in FP8."""
    grad_dtype: Dtype = "fp32"
    """The dtype in which weight gradients are computed."""
    accumulate_dtype: Literal[Dtype, "remainder"] | None = None
    """Gradient accumulation dtype, by default --grad-dtype. remainder is fp32 as bf16 + int16."""
    reduce_dtype: Dtype | None = None
    """The dtype in which gradients are reduced across devices. By default the accumulator's."""
    global_batch: Count = 32
    """Global batch size: sequences per step, over all devices."""
    ramp_batches: tuple[Count, ...] = ()
    """Smaller global batches with which the run starts, in turn. Each size compiles once."""
    ramp_steps: tuple[HostCount, ...] = ()
    """The last step that takes each of --ramp-batches."""
    micro_batch: Count | None = None
    """Microbatch size. By default a data-parallel rank's whole batch, or less with a pipeline."""
    zero_stage: Annotated[int, ZERO_STAGE] = 1
    """The data ranks shard the optimizer state (1), also the gradients (2), or also weights (3)."""
    checkpoint_every: HostCount = 500
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: HostCount = 2
    """How many of the newest checkpoints are kept."""
    keep_every: HostCount | None = None
    """Also save the steps that are multiples of this, and keep them for good."""
    keep_best: bool = False
    """Also save and keep the step that validates best. It is on with --val-data or a classifier."""
    time_limit: Positive | None = None
    """Save and exit, with status 124, before this many minutes have passed."""
    max_skipped_steps: HostCount = 25
    """Stop the run once this many steps in a row were skipped because of an inf or a NaN."""
    eval_every: HostCount = 100
    """Steps between evaluations. The last step is always evaluated."""
    eval_batches: HostCount | None = 8
    """Most global batches per evaluation. None, for all, goes with --val-data or a classifier."""
    val_fraction: Annotated[float, Range(at_least=0, at_most=0.5)] = 0.02
    """Fraction of --data that is held out for validation. 0, as with --val-data, holds none out."""
    sample_bytes: Annotated[int, Range(at_least=0, limit=sys.maxsize)] = 300
    """Characters of sample text that a decoder-only model generates at the end of the run."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to OUT/tensorboard."""
    wandb: bool = False
    """Also log the metrics to Weights & Biases, which its own WANDB_* variables set up."""
    profile: bool = False
    """Write a profiler trace of three steps, after five warm-up steps, to OUT/profile."""
    kernels: bool = True
    """Use the fused Pallas kernels in the layers, where the GPU and the shapes allow it."""
    memory_fraction: Share | None = dataclasses.field(default=None, kw_only=True)
    """The share of each GPU's memory that JAX takes. By default JAX's own setting, or 0.75."""
    cpu_devices: Devices | None = None
    """Run on this many virtual CPU devices."""
    model: ModelConfig = dataclasses.field(default_factory=DEFAULT_FAMILY.config)
    lora: LoRA = dataclasses.field(default_factory=LoRA)
    adapter: Adapters = dataclasses.field(default_factory=Adapters)
    ptuning: PTuning = dataclasses.field(default_factory=PTuning)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    cluster: Annotated[ClusterConfig, tyro.conf.OmitArgPrefixes] = dataclasses.field(
        default_factory=ClusterConfig
    )

    @property
    def policy(self) -> Policy:
        try:
            return Policy.from_name(self.precision, grad_dtype=self.grad_dtype)
        except ValueError as error:
            raise SettingError(str(error), "precision") from None

    @property
    def loss_scale(self) -> Literal["dynamic"] | float | None:
        setting = self.optimizer.loss_scale
        if setting == "auto":
            sums_in_fp16 = "fp16" in (self.accumulate_dtype, self.reduce_dtype)
            return "dynamic" if self.policy.needs_loss_scale or sums_in_fp16 else None
        return None if setting == "none" else setting

    @property
    def methods(self) -> tuple[Method, ...]:
        return read_methods(flatten(self))

    @property
    def text_lengths(self) -> tuple[int, ...]:
        """Returns the length of each sequence in a sample, less P-tuning's virtual tokens."""
        first, *others = self.model.lengths
        return first - sum(x.tokens for x in self.methods if isinstance(x, PTuning)), *others

    @property
    def validates(self) -> bool:
        return bool(self.val_fraction or self.val_data)

    def stages(self) -> list[range]:
        """Returns the layers of each pipeline stage."""
        mesh, model = self.mesh, self.model
        return divide_model(
            model.blocks,
            model.encoder_blocks,
            mesh.pipeline,
            mesh.virtual_stages,
            mesh.stage_layers or None,
            mesh.split_rank,
        )

    def microbatches(self, data: int) -> int:
        """Returns the number of microbatches per step, for the data-parallel size `data`."""
        unit = data * (self.micro_batch or 1)
        for size in (self.global_batch, *self.ramp_batches):
            if size % unit:
                name = "--global-batch" if size == self.global_batch else "--ramp-batches"
                micro = f"--micro-batch {self.micro_batch} x " if self.micro_batch else ""
                raise ValueError(
                    f"{name} {size} does not divide by {micro}--mesh.data {data}. "
                    f"Use a multiple of {unit}, such as {nearest.multiples(size, unit)}."
                )
        most = self.global_batch // unit
        if self.micro_batch:
            return most
        if self.mesh.pipeline == 1:
            return 1
        enough = _MICROBATCHES_PER_RANK * self.mesh.pipeline
        return next((count for count in nearest.all_divisors(most) if count >= enough), most)

    def check(self) -> None:
        """Raises a ValueError for settings that cannot work. It touches no device or file."""
        check_ranges(self, label=flag)
        for name, section in vars(self).items():
            if dataclasses.is_dataclass(section):
                check_ranges(section, f"{name}.", label=flag)
        mesh, is_fp16 = self.mesh, self.policy.param_dtype == "float16"
        self.cluster.check()
        self.optimizer.check()
        self._check_blend()
        self._check_ramp()
        self.model.check(mesh.tensor)
        if getattr(FAMILIES.get(self.model.family), "config", None) is not type(self.model):
            raise ValueError(
                f"A run would not load again as a {type(self.model).__name__}. Give that class a "
                "`family` name of its own, and list it under that name in FAMILIES."
            )
        check_arrays(self.model, self.global_batch, mesh.tensor)
        self._check_peft()
        self._check_task()
        for name in ("pack", "chat_template"):
            if getattr(self, name) and self.model.architecture != "decoder":
                raise SettingError(
                    f"{flag(name)} works for decoder-only models, and {self.model.display_name()} "
                    f"is an {self.model.architecture}. Leave it out.",
                    name,
                )
        self.stages()  # This raises if the layers cannot be divided among the stages.
        if mesh.sequence_parallel:
            for length in self.model.lengths:
                check_sequence_length(length, mesh.tensor)
        if mesh.data is not None:
            self.microbatches(mesh.data)
        if self.zero_stage > 1 and not self.optimizer.zero:
            raise ValueError(
                f"--zero-stage {self.zero_stage} shards the optimizer state, which "
                "--optimizer.no-zero forbids. Leave one of them out."
            )
        if is_fp16 and (master := self.optimizer.master) in ("remainder", "none"):
            raise ValueError(
                f"{self.precision} cannot train with --optimizer.master {master}: fp16 parameters "
                "need an fp32 copy. Use --optimizer.master full, or --precision bf16-O2."
            )
        if is_fp16 and self.loss_scale is None:
            raise ValueError(
                f"{self.precision} loses small gradients without a loss scale. Set "
                "--optimizer.loss-scale (optimizer.loss_scale) to dynamic or a number."
            )

    def _check_blend(self) -> None:
        weights, paths = self.data_weights, len(self.data)
        if weights and len(weights) != paths:
            raise SettingError(
                f"--data-weights has {len(weights)} weight(s) for the {paths} path(s) of --data. "
                "Give one for each path. A corpus of several files is one folder.",
                "data_weights",
            )
        if weights and not any(weights):
            raise SettingError("--data-weights are all 0. Make one positive.", "data_weights")

    def _check_ramp(self) -> None:
        sizes, steps = self.ramp_batches, self.ramp_steps
        if len(sizes) != len(steps):
            raise SettingError(
                f"--ramp-steps has {len(steps)} step(s) for the {len(sizes)} size(s) of "
                "--ramp-batches. Give the last step that takes each size.",
                "ramp_steps" if steps else "ramp_batches",
            )
        if list(steps) != sorted(set(steps)):
            raise SettingError(
                "--ramp-steps must rise. Each is the last step of a size, counted from the start "
                "of the run.",
                "ramp_steps",
            )
        if sizes and max(sizes) > self.global_batch:
            raise SettingError(
                f"--ramp-batches {max(sizes)} exceeds --global-batch {self.global_batch}, to which "
                "the batch grows. Lower it, or raise that.",
                "ramp_batches",
            )

    def _check_task(self) -> None:
        settings, is_encoder = flatten(self), self.model.architecture == "encoder"
        for name in _NOT_TO_CLASSIFY if self.task == "classify" else _ONLY_TO_CLASSIFY:
            if settings[name]:
                cause = "does not go with" if self.task == "classify" else "needs"
                raise SettingError(
                    f"{flag(name)} {cause} --task classify, which reads a --text-field and a "
                    "--label-field. Leave it out, or change the task.",
                    name,
                )
        if len(self.model.labels) == 1:
            raise SettingError(
                "--model.labels has one label. Give two or more, with spaces between them.",
                "model.labels",
            )
        if self.prompt_template is not None and is_encoder:
            raise SettingError(
                f"{self.model.display_name()} classifies with a head, and has no prompt. Leave "
                "--prompt-template out.",
                "prompt_template",
            )

    def _check_peft(self) -> None:
        if self.peft and self.init_from is None:
            raise ValueError(
                f"--peft {self.peft} would freeze random weights. Name a base with --init-from."
            )
        methods = self.methods
        for method in (self.lora, self.adapter, self.ptuning):
            if method in methods:
                method.check()
            elif method != type(method)():
                raise ValueError(
                    f"The --{method.kind}.* settings need --peft {method.kind}. Add that, or "
                    "leave them out."
                )
        shortest = _SHORTEST_TEXT[self.model.architecture]
        if self.ptuning in methods and self.text_lengths[0] < shortest:
            raise ValueError(
                f"--ptuning.tokens {self.ptuning.tokens} leaves too little room for text in "
                f"--model.sequence-length {self.model.sequence_length}. Use fewer."
            )


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Returns a dataclass's settings as JSON values, under dotted names such as `mesh.data`."""
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        name, value = prefix + field.name, getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            settings |= flatten(value, f"{name}.")
        elif isinstance(value, tuple):
            settings[name] = [str(x) if isinstance(x, Path) else x for x in value]
        else:
            settings[name] = str(value) if isinstance(value, Path) else value
    return settings


def run_settings(config: TrainConfig) -> dict[str, Any]:
    """Returns the flattened settings that all processes of a run share."""
    return {name: x for name, x in flatten(config).items() if not name.startswith("cluster.")}


def flag(name: str) -> str:
    """Returns the flag of a setting, such as `--mesh.split-rank` for `mesh.split_rank`."""
    return "--" + name.removeprefix("cluster.").replace("_", "-")
