"""A run's mesh, model and step as an H100 would trace them, with no devices and no arrays."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh

from jaxmp import nn
from jaxmp.config.build import make_model, make_step
from jaxmp.config.schema import MeshConfig, OptimizerConfig, TrainConfig
from jaxmp.data.tokenizer import ByteTokenizer
from jaxmp.engine.step import TrainStep
from jaxmp.mesh import abstract_mesh, tracing_on
from jaxmp.tasks import task
from jaxmp.utils import nearest
from jaxmp_kernels.backend import abstract_mode


def mesh_of(config: TrainConfig) -> AbstractMesh:
    """The data axis is by default what `cpu_devices` leave, or 1."""
    mesh = config.mesh
    replica = devices = mesh.tensor * mesh.pipeline
    if mesh.data is None and config.cpu_devices:
        devices = config.cpu_devices * (config.cluster.num_processes or 1)
        if devices % replica:
            raise ValueError(
                f"{devices} CPU devices do not divide by tensor {mesh.tensor} x pipeline "
                f"{mesh.pipeline}. Use {nearest.multiples(devices, replica)}, or give --mesh.data."
            )
    return abstract_mesh(mesh.data or devices // replica, mesh.tensor, mesh.pipeline)


def model_of(config: TrainConfig) -> Any:
    """Plans share it if they differ only in the optimizer, or in axes other than the tensor's."""
    mesh = MeshConfig(tensor=config.mesh.tensor)
    return _model(dataclasses.replace(config, mesh=mesh, optimizer=OptimizerConfig()))


def abstract_step(config: TrainConfig) -> TrainStep:
    with _outlining(config):
        return make_step(config, mesh_of(config), model_of(config))


def trace(config: TrainConfig, step: TrainStep) -> Any:
    """The jaxpr of `abstract_step(config)`."""
    with _outlining(config):
        return step.trace(batch_types(config)).jaxpr


def batch_types(config: TrainConfig) -> dict[str, jax.ShapeDtypeStruct]:
    """Those of the run's own objective."""
    text: Any = _BlankText()
    objective = task.make_objective(config, text, ByteTokenizer().fit(config.model.architecture))
    sample = objective.sample(0, np.random.default_rng(0))
    rows = config.global_batch
    return {name: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for name, x in sample.items()}


@contextlib.contextmanager
def _outlining(config: TrainConfig) -> Iterator[None]:
    with abstract_mode(), nn.use_kernels(config.kernels), warnings.catch_warnings():
        # One for each parameter and mesh. The plan's `zero_saving` sums them up.
        warnings.filterwarnings("ignore", "No dimension of the parameter")
        yield


@functools.lru_cache(maxsize=1)
def _model(config: TrainConfig) -> Any:
    with _outlining(config), tracing_on(abstract_mesh(tensor=config.mesh.tensor)):
        return nnx.eval_shape(lambda: make_model(config))


class _BlankText:
    pairs = 0

    def __len__(self) -> int:
        return 2**40

    def __getitem__(self, span: slice) -> np.ndarray:
        return np.zeros(span.stop - span.start, np.int32)
