"""Creates a model's parameters a few at a time, so that no device ever holds them all."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax.interpreters import partial_eval

from jaxmp.optim import trees
from jaxmp.optim.trees import Path

type ModelSource = nnx.Module | Callable[[], nnx.Module]


def parameter_maker(source: ModelSource) -> Callable[[Sequence[Path]], list[Any]]:
    """Gives the parameters at some paths. Of a function it runs only the operations for those."""
    if isinstance(source, nnx.Module):
        held = trees.by_path(nnx.state(source))
        return lambda paths: [held[path] for path in paths]

    program, types = jax.make_jaxpr(lambda: trees.by_path(nnx.state(source())), return_shape=True)()
    everything = sorted(types)

    def make(paths: Sequence[Path]) -> list[Any]:
        wanted = set(paths)
        part, _ = partial_eval.dce_jaxpr(program.jaxpr, [path in wanted for path in everything])
        # Not under jit: layers that are alike then share their small compiled programs.
        made = dict(zip(sorted(wanted), jax.core.eval_jaxpr(part, program.consts), strict=True))
        # A step consumes its state, which must not take an array that the function closed over.
        borrowed = set(map(id, program.consts))
        return [made[p].copy() if id(made[p]) in borrowed else made[p] for p in paths]

    return make
