"""Traces a run's model and step as for an H100, with no devices and no arrays."""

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
from jaxmp.config.build import make_step
from jaxmp.config.schema import TrainConfig
from jaxmp.config.sections import MeshConfig, OptimizerConfig
from jaxmp.data.tokenizer import ByteTokenizer
from jaxmp.engine.step import TrainStep
from jaxmp.mesh import abstract_mesh, tracing_on
from jaxmp.models.config import ModelConfig
from jaxmp.optim.layout import ReplicatedStateWarning
from jaxmp.tasks import labelled_data
from jaxmp.tasks.registry import task_class
from jaxmp.tasks.task import Task
from jaxmp.utils import nearest
from jaxmp_kernels.backend import abstract_mode


def mesh_of(config: TrainConfig) -> AbstractMesh:
    """Returns the mesh. By default its data axis takes the remaining `cpu_devices`, or is 1."""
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
    """Returns the abstract model, cached across optimizers and across data and pipeline sizes."""
    mesh = MeshConfig(tensor=config.mesh.tensor)
    return _model(dataclasses.replace(config, mesh=mesh, optimizer=OptimizerConfig()))


def planned_model(config: TrainConfig) -> ModelConfig:
    """Returns the model's settings, with made-up labels for a classifier that names none."""
    return _task(config).config.model


def abstract_step(config: TrainConfig) -> TrainStep:
    with _abstract_tracing(config):
        return make_step(config, mesh_of(config), model_of(config))


def trace(config: TrainConfig, step: TrainStep) -> Any:
    """Returns the jaxpr of `abstract_step(config)`."""
    with _abstract_tracing(config):
        return step.trace(batch_types(config)).jaxpr


def batch_types(config: TrainConfig) -> dict[str, jax.ShapeDtypeStruct]:
    return _task(config).objective().abstract_batch(config.global_batch)


def sample_of(config: TrainConfig, document: int | None) -> dict[str, np.ndarray]:
    """Returns a batch of one sample, packed with documents of this length if it is given."""
    sample = {name: np.zeros((1, *x.shape[1:]), int) for name, x in batch_types(config).items()}
    if document:
        sample["segment_ids"] += np.arange(sample["segment_ids"].shape[1]) // document
    return sample


class _Zeros:
    """Stands in for a corpus that is one long document."""

    def __len__(self) -> int:
        return 2**40

    def __getitem__(self, span: slice) -> np.ndarray:
        return np.zeros(span.stop - span.start, np.int32)

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        return np.zeros(0, np.int64)


def _task(config: TrainConfig) -> Task:
    """Returns the task for plain text or for a made-up record, since a plan reads no data."""
    corpus: Any = _Zeros()
    tokenizer = ByteTokenizer().fit(architecture := config.model.architecture)
    if config.task == "classify":
        return labelled_data.without_data(config, tokenizer)
    return task_class(architecture, "text")(config, corpus, tokenizer)


@contextlib.contextmanager
def _abstract_tracing(config: TrainConfig) -> Iterator[None]:
    with abstract_mode(), nn.use_kernels(config.kernels), warnings.catch_warnings():
        # ZeRO would warn for each parameter and mesh. The plan's `zero_saving` covers them all.
        warnings.simplefilter("ignore", ReplicatedStateWarning)
        yield


@functools.lru_cache(maxsize=1)
def _model(config: TrainConfig) -> Any:
    with _abstract_tracing(config), tracing_on(abstract_mesh(tensor=config.mesh.tensor)):
        return nnx.eval_shape(_task(config).make_model)
