"""Refuses models that the training step cannot run, or cannot take its initial weights from."""

import warnings
from collections.abc import Collection
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxmp.engine import hooks
from jaxmp.engine.split_model import why_not_split
from jaxmp.mesh import PIPELINE, TENSOR
from jaxmp.nn import StagedModel
from jaxmp.parallel.weight import Frozen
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
    name = type(model).__name__
    unsplit_reason = why_not_split(model)
    staged = unsplit_reason is None
    for method in ("begin", "finish", "count") if staged else ("loss", "count"):
        defined = getattr(type(model), method, None)
        if not callable(defined) or (method != "loss" and defined is getattr(StagedModel, method)):
            raise TypeError(
                f"{name} has no method {method!r}. Make it a jaxmp.nn.StagedModel with begin, "
                "finish and count, or write your own step with jaxmp.value_and_grad."
            )
    if staged and not isinstance(getattr(model, "blocks", None), nnx.List):
        raise TypeError(f"{name} must keep its layers in self.blocks, an nnx.List.")
    if not staged and (mesh.shape[PIPELINE] > 1 or sequence_parallel):
        raise TypeError(
            "Pipeline and sequence parallelism run a model block by block, but "
            f"{unsplit_reason}. Make it a jaxmp.nn.StagedModel that overrides begin, run_block or "
            "finish, not loss or stream."
        )
    if others := list(trees.by_path(nnx.state(model, nnx.Not((nnx.Param, Frozen))))):
        raise ValueError(
            "make_train_step carries only nnx.Param variables, but the model also has "
            f"{trees.name(others[0])}. Compute constants where they are used, and take "
            "dropout from jaxmp.nn. For other state, write a step with jaxmp.value_and_grad."
        )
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
    leaves = {path: jax.typeof(x) for path, x in trees.by_path(nnx.state(model)).items()}
    return {path: f"{x.dtype}{list(x.shape)}" for path, x in leaves.items()}
