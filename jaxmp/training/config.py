"""A run's settings. These dataclasses are the one source of flags, help and config files."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Literal

from jaxmp.data.text import BYTE_VOCABULARY
from jaxmp.models import GPTConfig
from jaxmp.policy import Policy

Dtype = Literal["fp32", "bf16", "fp16"]


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """The devices."""

    data: int | None = None
    """Data-parallel size. By default, all the devices that the tensor axis leaves."""
    tensor: int = 1
    """Devices that share each layer."""


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """AdamW and its schedule: a linear warm-up, then a cosine."""

    learning_rate: float = 6e-4
    """The peak."""
    warmup_steps: int | None = None
    """By default a tenth of the schedule, and at most 2000."""
    decay_steps: int | None = None
    """The step at which the cosine ends. By default the run's last."""
    final_ratio: float = 0.1
    """The last learning rate, as a share of the peak."""
    b1: float = 0.9
    """Decay of the first moment."""
    b2: float = 0.95
    """Decay of the second moment."""
    eps: float = 1e-8
    """Added to the step's denominator."""
    weight_decay: float = 0.1
    """Applies to matrices, not to biases and norms."""
    clip_norm: float | None = 1.0
    """The largest global gradient norm."""
    master: Literal["auto", "remainder", "full", "none"] = "auto"
    """Master weights. With auto, remainders for bf16 parameters and a full copy for fp16."""
    mu_dtype: Literal["fp32", "bf16"] = "fp32"
    """Storage of the first moment."""
    nu_dtype: Literal["fp32", "bf16"] = "fp32"
    """Storage of the second moment."""
    zero: bool = True
    """Shard the state over the data axis."""
    loss_scale: Literal["auto", "dynamic", "none"] | float = "auto"
    """With auto, dynamic wherever fp16 is used. A number is a static scale."""
    implementation: Literal["auto", "pallas", "xla"] = "auto"
    """With auto, the Pallas kernel where it runs."""


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """Trains a GPT on text. The same command with the same --out resumes."""

    out: Path | None = None
    """The run's folder. By default runs/PRESET."""
    steps: int = 1000
    """Train until this step."""
    data: tuple[Path, ...] = ()
    """Text files and folders. By default, the source of Python's standard library."""
    seed: int = 0
    """For the initial weights, the data order and dropout."""
    precision: str = "bf16-O2"
    """fp32, bf16-O1, bf16-O2, fp16-O1 or fp16-O2."""
    grad_dtype: Dtype = "fp32"
    """The dtype in which weight gradients are computed."""
    accumulate_dtype: Literal[Dtype, "remainder"] | None = None
    """How microbatches' gradients are summed. By default in grad_dtype."""
    reduce_dtype: Dtype | None = None
    """How gradients are sent between devices. By default as they are summed."""
    global_batch: int = 32
    """Sequences in a step, over all devices."""
    micro_batch: int | None = None
    """Sequences that a device takes at once. By default its whole share."""
    checkpoint_every: int = 500
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints are kept."""
    eval_every: int = 100
    """Steps between evaluations. The last step is always evaluated."""
    eval_batches: int = 8
    """At most this many global batches in an evaluation."""
    val_fraction: float = 0.02
    """The share of the text that is held out. With 0 there is no evaluation."""
    sample_bytes: int = 300
    """The length of the sample that is printed at the end."""
    cpu_devices: int | None = None
    """Run on this many virtual CPU devices."""
    model: GPTConfig = dataclasses.field(default_factory=GPTConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)

    @property
    def policy(self) -> Policy:
        return Policy.from_name(self.precision, grad_dtype=self.grad_dtype)

    @property
    def loss_scale(self) -> Literal["dynamic"] | float | None:
        setting = self.optimizer.loss_scale
        if setting == "auto":
            sends_fp16 = "fp16" in (self.accumulate_dtype, self.reduce_dtype)
            return "dynamic" if self.policy.needs_loss_scale or sends_fp16 else None
        return None if setting == "none" else setting

    def microbatches(self, data: int) -> int:
        """How many microbatches each of `data` devices takes in a step."""
        unit = data * (self.micro_batch or 1)
        if self.global_batch % unit:
            micro = f"--micro-batch {self.micro_batch} x " if self.micro_batch else ""
            raise ValueError(
                f"--global-batch {self.global_batch} does not divide by {micro}--mesh.data {data}. "
                f"Use a multiple of {unit}, such as {-(-self.global_batch // unit) * unit}."
            )
        return self.global_batch // unit if self.micro_batch else 1

    def check(self) -> None:
        """Refuses settings that cannot work, before any device or file is touched."""
        settings = flatten(self)
        for name, (lowest, highest) in _RANGES.items():
            value = settings[name]
            if value is not None and not lowest <= value <= highest:
                limit = "" if highest == math.inf else f" and at most {highest}"
                raise ValueError(f"{flag(name)} must be at least {lowest}{limit}, not {value}.")
        self.model.check(self.mesh.tensor)
        if self.model.vocab_size < BYTE_VOCABULARY:
            raise ValueError(
                f"Tokens are bytes, so --model.vocab-size must be at least {BYTE_VOCABULARY}, "
                f"not {self.model.vocab_size}."
            )
        master, param_dtype = self.optimizer.master, self.policy.param_dtype
        if param_dtype == "float16" and master in ("remainder", "none"):
            raise ValueError(
                f"{self.precision} cannot train with --optimizer.master {master}: fp16 parameters "
                "need an fp32 copy. Use --optimizer.master full, or --precision bf16-O2."
            )
        if param_dtype == "float16" and self.loss_scale is None:
            raise ValueError(
                f"{self.precision} loses small gradients with no loss scale. Set "
                "--optimizer.loss-scale (optimizer.loss_scale) to dynamic or a number."
            )


_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(
        (
            *("steps", "global_batch", "micro_batch", "checkpoint_every", "keep_checkpoints"),
            *("eval_every", "eval_batches", "cpu_devices", "mesh.data", "mesh.tensor"),
            "optimizer.decay_steps",
        ),
        (1, math.inf),
    ),
    "sample_bytes": (0, math.inf),
    "optimizer.warmup_steps": (0, math.inf),
    "optimizer.learning_rate": (0, 1000),
    "optimizer.final_ratio": (0, 1),
    "val_fraction": (0, 0.5),
    "seed": (0, 2**31 - 1),
}


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """The settings by their dotted names, as JSON holds them."""
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        name, value = prefix + field.name, getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            settings |= flatten(value, f"{name}.")
        elif isinstance(value, tuple):
            settings[name] = list(map(str, value))
        else:
            settings[name] = str(value) if isinstance(value, Path) else value
    return settings


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
