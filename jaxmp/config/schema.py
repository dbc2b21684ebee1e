"""A run's settings. These dataclasses are the one source of flags, help and config files."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from jaxmp.checkpoint.run_record import read_methods
from jaxmp.config.size_limits import INT32_MAX, MOST_DEVICES, check_arrays
from jaxmp.data.documents import DEFAULT_FIELD
from jaxmp.engine.pipeline.stages import divide_model
from jaxmp.models import GPTConfig
from jaxmp.models.config import ModelConfig
from jaxmp.optim.hyperparams import check_number
from jaxmp.parallel.collectives import check_sequence_length
from jaxmp.peft import Adapters, LoRA, PTuning
from jaxmp.peft.method import Method
from jaxmp.peft.surgery import Kind
from jaxmp.policy import Policy
from jaxmp.utils import nearest

Dtype = Literal["fp32", "bf16", "fp16"]

_MICROBATCHES_A_RANK = 4
_SHORTEST_TEXT = {"gpt": 1, "t5": 3, "bert": 5}


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """The devices."""

    data: int | None = None
    """Data-parallel size. By default, all the devices that the other axes leave."""
    tensor: int = 1
    """Devices that share each layer. They lie within one host."""
    pipeline: int = 1
    """Devices that divide the layers among them."""
    virtual_stages: int = 1
    """Stages on each pipeline rank. More of them shrink the idle time, and send more."""
    stage_layers: tuple[int, ...] = ()
    """The layers in each stage. By default as even as they can be, with the last stage lightest."""
    split_rank: int | None = None
    """The stage at which T5's decoder starts. By default by the two halves' layer counts."""
    sequence_parallel: bool = False
    """The tensor ranks also divide the norms, dropout and residual stream, by position."""


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """Several processes. Slurm, Open MPI and an Indexed Job of Kubernetes need none of this."""

    coordinator: str | None = None
    """HOST:PORT of process 0. By default JAX_COORDINATOR_ADDRESS."""
    num_processes: int | None = None
    """How many take part."""
    process_id: int | None = None
    """This one's number, from 0."""
    local_devices: tuple[int, ...] = ()
    """This process's GPUs. By default all, or under srun and mpirun its share of the host's."""
    join_timeout: int = 300
    """Seconds to wait for all processes to start."""
    peer_timeout: int = 60
    """Seconds after which a silent process counts as dead, and the others exit."""
    stall_timeout: int = 1800
    """Seconds in which no step ends, compiling and saving included, after which all exit."""

    def check(self) -> None:
        if self.coordinator:
            check_address("--coordinator", self.coordinator)
        if self.num_processes is not None and (self.process_id or 0) >= self.num_processes:
            raise ValueError(
                f"--process-id {self.process_id} is not among --num-processes "
                f"{self.num_processes}. Count from 0 to {self.num_processes - 1}."
            )


def check_address(name: str, address: str) -> None:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"{name} must be HOST:PORT, such as node1:29500, not {address!r}.")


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
    mu_dtype: Literal[Dtype, "int8"] = "fp32"
    """Storage of the first moment. fp16 and int8 have a scale for each 32 elements."""
    nu_dtype: Literal[Dtype, "int8"] = "fp32"
    """Storage of the second moment, likewise."""
    zero: bool = True
    """Shard the state over the data axis."""
    loss_scale: Literal["auto", "dynamic", "none"] | float = "auto"
    """With auto, dynamic wherever fp16 is used. A number is a static scale."""
    implementation: Literal["auto", "pallas", "xla"] = "auto"
    """With auto, the Pallas kernel where it runs."""

    def check(self) -> None:
        """As the optimizer will, but at once and by the settings' whole names."""
        for name in ("b1", "b2"):
            check_number(flag(f"optimizer.{name}"), getattr(self, name), below=1)
        for name in ("eps", "weight_decay"):
            check_number(flag(f"optimizer.{name}"), getattr(self, name))
        for name in ("clip_norm", "loss_scale"):
            if isinstance(value := getattr(self, name), int | float):
                check_number(flag(f"optimizer.{name}"), value, positive=True)


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """Trains a model on text. The same command with the same --out resumes."""

    out: Path | None = None
    """The run's folder. By default runs/PRESET; with --init-from, runs/NAME-tuned or -KIND."""
    steps: int = 1000
    """Train until this step."""
    data: tuple[Path, ...] = ()
    """Text, JSON Lines, gzip, folders and .bin/.idx data. By default Python's standard library."""
    text_field: str = DEFAULT_FIELD
    """The field of a JSON Lines record that holds its text."""
    tokenizer: str | None = None
    """A hub name, a folder, or bytes. By default that of init_from or prepared data, else bytes."""
    init_from: str | None = None
    """First weights, and the model's size: a hub name, a folder of safetensors, or a run."""
    peft: Kind | None = None
    """Freeze the first weights, and train only what this method adds."""
    mask_rate: float = 0.15
    """The share of the tokens that T5 and BERT must guess."""
    mean_span: float = 3.0
    """The mean length of the spans that T5 must guess."""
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
    """Sequences that a device takes at once. By default its share, or less with a pipeline."""
    checkpoint_every: int = 500
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints are kept."""
    max_skipped_steps: int = 25
    """The run stops when it has skipped this many steps in a row as not finite."""
    eval_every: int = 100
    """Steps between evaluations. The last step is always evaluated."""
    eval_batches: int = 8
    """At most this many global batches in an evaluation."""
    val_fraction: float = 0.02
    """The share of the text that is held out. With 0 there is no evaluation."""
    sample_bytes: int = 300
    """The length of the sample that is printed at the end, for a GPT."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to OUT/tensorboard."""
    profile: bool = False
    """Write a profiler trace of three steps, after five that warm up, to OUT/profile."""
    kernels: bool = True
    """Run norms, MLPs and the loss in Pallas kernels, where the GPU and the sizes allow it."""
    cpu_devices: int | None = None
    """Run on this many virtual CPU devices."""
    model: ModelConfig = dataclasses.field(default_factory=GPTConfig)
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
        return Policy.from_name(self.precision, grad_dtype=self.grad_dtype)

    @property
    def loss_scale(self) -> Literal["dynamic"] | float | None:
        setting = self.optimizer.loss_scale
        if setting == "auto":
            sends_fp16 = "fp16" in (self.accumulate_dtype, self.reduce_dtype)
            return "dynamic" if self.policy.needs_loss_scale or sends_fp16 else None
        return None if setting == "none" else setting

    @property
    def methods(self) -> tuple[Method, ...]:
        return read_methods(flatten(self))

    @property
    def text_lengths(self) -> tuple[int, ...]:
        """What virtual tokens leave of each sequence in a sample."""
        first, *others = self.model.lengths
        return first - sum(x.tokens for x in self.methods if isinstance(x, PTuning)), *others

    def stages(self) -> list[range]:
        """The layers of each pipeline stage."""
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
        """How many microbatches each of `data` devices takes in a step."""
        unit = data * (self.micro_batch or 1)
        if self.global_batch % unit:
            micro = f"--micro-batch {self.micro_batch} x " if self.micro_batch else ""
            raise ValueError(
                f"--global-batch {self.global_batch} does not divide by {micro}--mesh.data {data}. "
                f"Use a multiple of {unit}, such as {nearest.multiples(self.global_batch, unit)}."
            )
        share = self.global_batch // unit
        if self.micro_batch or self.mesh.pipeline == 1:
            return share if self.micro_batch else 1
        # With fewer, a pipeline would stand idle for more than a fifth of the time.
        enough = min(_MICROBATCHES_A_RANK * self.mesh.pipeline, share)
        return next(count for count in range(enough, share + 1) if share % count == 0)

    def check(self) -> None:
        """Refuses settings that cannot work, before any device or file is touched."""
        for name, setting in flatten(self).items():
            for value in setting if isinstance(setting, list) else [setting]:
                _check_range(name, value)
        self.optimizer.check()
        mesh, param_dtype = self.mesh, self.policy.param_dtype
        self.cluster.check()
        self.model.check(mesh.tensor)
        check_arrays(self.model, self.global_batch, mesh.tensor)
        self._check_peft()
        self.stages()
        for length in self.model.lengths if mesh.sequence_parallel else ():
            check_sequence_length(length, mesh.tensor)
        if mesh.data is not None:
            self.microbatches(mesh.data)
        master = self.optimizer.master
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
        if self.ptuning in methods and self.text_lengths[0] < _SHORTEST_TEXT[self.model.family]:
            raise ValueError(
                f"--ptuning.tokens {self.ptuning.tokens} leaves too little room for text in "
                f"--model.sequence-length {self.model.sequence_length}. Use fewer."
            )


_LOWEST: dict[str, float] = {
    **dict.fromkeys(
        (
            *("steps", "global_batch", "micro_batch", "checkpoint_every", "keep_checkpoints"),
            *("eval_every", "eval_batches", "cpu_devices", "mesh.data", "mesh.tensor"),
            *("mesh.pipeline", "mesh.virtual_stages", "optimizer.decay_steps"),
            *("cluster.num_processes", "cluster.join_timeout", "cluster.peer_timeout"),
            *("cluster.stall_timeout", "max_skipped_steps"),
        ),
        1,
    ),
    **dict.fromkeys(
        ("cluster.process_id", "cluster.local_devices", "sample_bytes", "optimizer.warmup_steps"), 0
    ),
}
_RANGES: dict[str, tuple[float, float]] = {
    "optimizer.learning_rate": (0, 1000),
    "optimizer.final_ratio": (0, 1),
    "val_fraction": (0, 0.5),
    "mask_rate": (0.001, 0.9),
    "mean_span": (1, 1000),
    "seed": (0, INT32_MAX),
}
_HIGHEST = {
    # Only the host counts these, and people give a huge number to mean "never" or "all".
    **dict.fromkeys(
        (
            *("steps", "checkpoint_every", "keep_checkpoints", "eval_every", "eval_batches"),
            *("max_skipped_steps", "sample_bytes", "optimizer.decay_steps"),
        ),
        sys.maxsize,
    ),
    # Python builds each layer, device and position, and would take hours or all memory over more.
    **dict.fromkeys(("model.layers", "model.decoder_layers", "mesh.virtual_stages"), 10_000),
    **dict.fromkeys(("cpu_devices", "mesh.data", "mesh.tensor", "mesh.pipeline"), MOST_DEVICES),
    **dict.fromkeys(("model.sequence_length", "model.target_length", "model.max_distance"), 2**24),
    # A weight of this width and of any other that fits in an int32 is an array that XLA can hold.
    **dict.fromkeys(("model.hidden", "lora.rank", "adapter.width", "ptuning.width"), 2**24),
}
"""The limits of whole numbers. Any other must fit in an int32."""


def _check_range(name: str, value: Any) -> None:
    if value is None:
        return
    if name in _RANGES:
        lowest, highest = _RANGES[name]
        if not lowest <= value <= highest:
            raise ValueError(
                f"{flag(name)} must be at least {lowest} and at most {highest}, not {value}."
            )
    elif name in _LOWEST and value < _LOWEST[name]:
        raise ValueError(f"{flag(name)} must be at least {_LOWEST[name]}, not {value}.")
    elif type(value) is int and value > (highest := _HIGHEST.get(name, INT32_MAX)):
        raise ValueError(f"{flag(name)} must be at most {highest:,}, not {value:,}.")


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """The settings by their dotted names, as JSON holds them."""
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
    """Those that all processes of a run share."""
    return {name: x for name, x in flatten(config).items() if not name.startswith("cluster.")}


def flag(name: str) -> str:
    return "--" + name.removeprefix("cluster.").replace("_", "-")
