"""Builds a run's model, optimizer and step from its settings."""

import functools
import os
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxmp import peft
from jaxmp.config.schedule import make_schedule
from jaxmp.config.schema import TrainConfig
from jaxmp.engine.init import ModelSource
from jaxmp.engine.state import State, bytes_per_device
from jaxmp.engine.step import TrainStep, make_train_step
from jaxmp.mesh import DATA
from jaxmp.models.base import LanguageModel
from jaxmp.optim.adam import adamw
from jaxmp.optim.base import Optimizer
from jaxmp.optim.groups import ParamGroup
from jaxmp.optim.loss_scale import DynamicLossScale
from jaxmp.optim.muon import muon
from jaxmp_kernels import adam, backend

_ADAMS_RMS = 0.2  # Scaled to this, Muon suits AdamW's rates and weight decay (Liu et al., 2025).


def check_implementation(config: TrainConfig) -> None:
    is_forced = config.optimizer.implementation == "pallas"
    if is_forced and (unmet := adam.KERNEL.unmet_need(backend.target())):
        raise ValueError(
            f"The Pallas kernel for Adam {unmet}. Use --optimizer.implementation auto."
        )


def make_optimizer(config: TrainConfig) -> Optimizer:
    check_implementation(config)
    settings, schedule = config.optimizer, make_schedule(config)
    shared: dict[str, Any] = {
        "eps": settings.eps,
        "mu_dtype": settings.mu_dtype,
        "nu_dtype": settings.nu_dtype,
        "weight_decay": settings.weight_decay,
        "groups": [ParamGroup(_vectors, weight_decay=0.0)],
        "master": settings.master,
        "shard_axis": DATA if settings.zero else None,
        "clip_norm": settings.clip_norm,
        "skip_nonfinite": True,
        "loss_scale": config.loss_scale,
        "implementation": None if settings.implementation == "auto" else settings.implementation,
    }
    if settings.name == "adamw":
        return adamw(schedule, settings.b1, settings.b2, **shared)
    return muon(
        schedule,
        beta=settings.momentum,
        consistent_rms=_ADAMS_RMS,
        adam_b1=settings.b1,
        adam_b2=settings.b2,
        adam_weight_decay=settings.weight_decay,
        **shared,
    )


def _vectors(params: Any) -> Any:
    return jax.tree.map(lambda x: x.ndim < 2, params)


def with_loss_scale(config: TrainConfig, state: State) -> State:
    """Returns a restored `state` with the loss scale of `config`, which may have changed."""
    if (stored := state.optimizer.loss_scale) is None:
        return state
    scale, dynamic = config.loss_scale, DynamicLossScale()
    if scale == "dynamic":
        # A stored scale above what dynamic scaling could have reached was static, so cap it.
        growths = min(int(state.optimizer.count) // dynamic.window, 64)
        scale = min(float(stored.scale), dynamic.initial * dynamic.factor**growths)
    loss_scale = stored._replace(scale=jax.device_put(np.float32(scale), stored.scale.sharding))
    return state._replace(optimizer=state.optimizer._replace(loss_scale=loss_scale))


def make_model(config: TrainConfig) -> LanguageModel:
    rngs = nnx.Rngs(config.seed)
    model: Any = config.model.build(policy=config.policy, rngs=rngs)
    return peft.apply(model, *config.methods, rngs=rngs) if config.peft else model


def make_step(
    config: TrainConfig,
    mesh: Any,
    model: ModelSource | None = None,
    tx: optax.GradientTransformation | None = None,
) -> TrainStep:
    """Returns the training step. The planner passes an abstract `mesh` and `model`.

    A step that only evaluates takes `NO_OPTIMIZER` as `tx`, in place of the configured one.
    """
    step = make_train_step(
        functools.partial(make_model, config) if model is None else model,
        make_optimizer(config) if tx is None else tx,
        mesh,
        microbatches=config.microbatches(mesh.shape[DATA]),
        virtual_stages=config.mesh.virtual_stages,
        stage_layers=config.mesh.stage_layers or None,
        split_rank=config.mesh.split_rank,
        sequence_parallel=config.mesh.sequence_parallel,
        accumulate_dtype=config.accumulate_dtype,
        reduce_dtype=config.reduce_dtype,
        seed=config.seed,
        zero_stage=config.zero_stage,
        pad_shards=config.optimizer.zero,
    )
    if isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "cpu":
        _check_host_memory(bytes_per_device(step.abstract_state()) * len(mesh.local_devices))
    return step


def _check_host_memory(needed: int) -> None:
    """Fails early, because a host that runs out of memory kills the process with no message."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise ValueError(
            f"The parameters and optimizer state take {needed / 2**30:,.0f} GiB on this machine's "
            f"CPU, which has {memory / 2**30:,.0f} GiB. Use a smaller model, or see what GPUs it "
            "needs with `jaxmp plan` and the same settings."
        )
