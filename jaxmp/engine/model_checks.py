"""Refuses models that the training step cannot run, or cannot take its initial weights from."""

import warnings
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxmp.engine import hooks, losses
from jaxmp.engine.abstract_params import is_trained, variables_of
from jaxmp.engine.functional import FunctionalModel
from jaxmp.engine.split_model import why_not_split
from jaxmp.engine.written_state import WRITTEN_STATE
from jaxmp.mesh import PIPELINE, TENSOR
from jaxmp.nn import StagedModel
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath

_MIXING_TOKENS = (
    nnx.MultiHeadAttention,
    nnx.Conv,
    nnx.ConvTranspose,
    nnx.RNN,
    nnx.GroupNorm,
    nnx.InstanceNorm,
)


def check_model(model: Any, mesh: Mesh, *, sequence_parallel: bool) -> None:
    unsplit_reason = why_not_split(model)
    staged = unsplit_reason is None
    _check_methods(model, staged)
    wants_more = mesh.shape[TENSOR] > 1 or mesh.shape[PIPELINE] > 1 or sequence_parallel
    if isinstance(model, FunctionalModel) and wants_more:
        raise ValueError(
            "A Linen module or a loss function trains over the data axis only, with no tensor, "
            "sequence or pipeline parallelism. Use make_mesh(data=...), with zero_stage=3 to shard "
            "its parameters, or write the model as a jaxmp.nn.StagedModel."
        )
    if not staged and (mesh.shape[PIPELINE] > 1 or sequence_parallel):
        raise TypeError(
            "Pipeline and sequence parallelism run a model block by block, but "
            f"{unsplit_reason}. Make it a jaxmp.nn.StagedModel that overrides begin, run_block or "
            "finish, not loss or stream."
        )
    _check_params(model)
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.BatchNorm) and node.use_running_average is False:
            where = trees.name(tuple(map(str, path)))
            raise ValueError(f"The BatchNorm {where} updates its statistics, and {WRITTEN_STATE}")
    shards_sequence = sequence_parallel and mesh.shape[TENSOR] > 1
    for path, node in nnx.iter_graph(model.blocks) if shards_sequence else ():
        if isinstance(node, _MIXING_TOKENS):
            warnings.warn(
                f"Block {path[0]} has an nnx.{type(node).__name__}, which mixes tokens. Under "
                "sequence parallelism it is wrong unless its input comes from "
                "jaxmp.nn.gather_positions or a column layer.",
                stacklevel=3,
            )
            break
    hooks.check_mesh(model, mesh)


def _check_params(model: nnx.Module) -> None:
    if not (params := trees.by_path(variables_of(model, is_trained))):
        raise ValueError(
            "The model has nothing to train. Keep its weights in nnx.Param variables, or give "
            "floating-point arrays as params=."
        )
    for path, x in params.items():
        if jnp.issubdtype(jax.typeof(x).dtype, jnp.complexfloating):
            raise TypeError(
                f"The parameter {trees.name(path)} is complex, and the step trains only real ones. "
                "Keep its real and imaginary parts as two parameters, and join them with "
                "jax.lax.complex. If it is a constant, keep it out of the parameters."
            )


def _check_methods(model: Any, staged: bool) -> None:
    name = type(model).__name__
    needed = ["begin", "finish"] if staged else ["loss"]
    for method in [*needed, "count"] if isinstance(model, StagedModel) else needed:
        defined = getattr(type(model), method, None)
        if not callable(defined) or (method != "loss" and defined is getattr(StagedModel, method)):
            fix = "Give it loss(batch), which returns the mean loss, make"
            raise TypeError(
                f"{name} has no method {method!r}. {fix if method == 'loss' else 'Make'} it a "
                "jaxmp.nn.StagedModel with begin, finish and count, or write your own step with "
                "jaxmp.value_and_grad."
            )
    if not staged:
        losses.loss_options(model)
    elif not isinstance(getattr(model, "blocks", None), nnx.List):
        raise TypeError(f"{name} must keep its layers in self.blocks, an nnx.List.")


def check_same_model(given: nnx.Module, expected: nnx.Module) -> None:
    """Raises unless `given` can supply the weights of a step that was made from `expected`."""
    theirs, ours = map(hooks.describe_methods, (given, expected))
    if theirs != ours:
        raise ValueError(
            f"The model has the adapters {theirs}, but the step was made with {ours}. Call "
            "peft.apply or peft.merge before make_train_step, and start from that model."
        )
    check_same_weights(given, expected)


def check_same_weights(
    given: nnx.Module, expected: nnx.Module, paths: Collection[KeyPath] | None = None
) -> None:
    """Raises if the models' weights differ in shape or dtype, at `paths` or else anywhere."""
    theirs, ours = _describe_weights(given), _describe_weights(expected)
    for path in sorted(theirs.keys() | ours.keys() if paths is None else paths):
        if theirs.get(path) != ours.get(path):
            raise ValueError(
                f"{trees.name(path)} is {theirs.get(path, 'missing')} in this model, but "
                f"{ours.get(path, 'missing')} in the step's. Give one of the same size and Policy."
            )


def _describe_weights(model: nnx.Module) -> dict[KeyPath, str]:
    leaves = {path: jax.typeof(x) for path, x in trees.by_path(variables_of(model)).items()}
    return {path: f"{x.dtype}{list(x.shape)}" for path, x in leaves.items()}
