"""What a run says of itself before its first step."""

from collections.abc import Iterator

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxmp.checkpoint import run_record
from jaxmp.config.build import make_model
from jaxmp.config.schema import TrainConfig
from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.trainer import kernel_report
from jaxmp_kernels.choices import Choices


def of_model(
    config: TrainConfig, mesh: Mesh, first_weights: str | None, kernels: Choices | None
) -> Iterator[str]:
    with jax.set_mesh(mesh):
        model = nnx.eval_shape(lambda: make_model(config))
    sizes, count = mesh.shape, sum(x.size for x in jax.tree.leaves(model))
    yield (
        f"{type(model).__name__} of {count:,} parameters in {config.precision}, with "
        f"{kernel_report.libraries(kernels)}"
    )
    processes = f" in {jax.process_count()} processes" * (jax.process_count() > 1)
    yield (
        f"{mesh.size} x {mesh.devices.flat[0].device_kind}{processes} (data {sizes[DATA]}, "
        f"tensor {sizes[TENSOR]}, pipeline {sizes[PIPELINE]}); a step takes "
        f"{config.global_batch} sequences of {' + '.join(map(str, config.model.lengths))} in "
        f"{config.microbatches(sizes[DATA])} microbatch(es) a device"
    )
    yield from kernel_report.lines(kernels)
    if sizes[PIPELINE] > 1:
        yield f"Layers in each stage: {' '.join(str(len(x)) for x in config.stages())}"
    if first_weights:
        yield f"{'Frozen base' if config.peft else 'First weights'}: {first_weights}"
    if config.peft:
        trained = sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
        yield f"Training {config.peft}: {trained:,} parameters, {trained / count:.2%} of all"
    if config.peft and config.init_from and run_record.find(config.init_from):
        yield "Note: the base is a run. If that trains further, this adapter will not load."
    if virtual := model.virtual_tokens:
        yield f"{virtual} virtual tokens leave {config.text_lengths[0]} positions for text"
