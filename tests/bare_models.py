"""The smallest model that a step takes, for tests of what is around the step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxmp


class Parameters(nnx.Module):
    def __init__(self, shapes):
        def draw(shape):
            return nnx.Param(jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.bfloat16))

        self.w = nnx.data(jax.tree.map(draw, shapes, is_leaf=lambda x: isinstance(x, tuple)))

    def loss(self, batch, keys):
        return sum(x.astype(jnp.float32).sum() for x in jax.tree.leaves(self)) * batch.sum()

    def count(self, batch):
        return jnp.int32(len(batch))


def abstract_step(tx=None, **shapes):
    build = functools.partial(Parameters, shapes)
    return jaxmp.make_train_step(build, tx or jaxmp.adamw(0.1), jaxmp.make_mesh())


def numbered(step, number):
    """Returns the initial state of `step`, as if it were that of step `number`."""
    state = _initial(step)
    return state._replace(step=state.step + number)


@functools.cache
def _initial(step):
    return step.init()
