"""Masks hold booleans. Anything else would count as True, and select every parameter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmp

PARAMS = {"body": np.ones(2, "f4"), "head": np.ones(2, "f4")}


@pytest.mark.parametrize(
    "make",
    [
        lambda mask: jaxmp.adamw(0.1, mask=mask),
        lambda mask: jaxmp.adamw(0.1, groups=[jaxmp.ParamGroup(mask, learning_rate=0.0)]),
    ],
    ids=["mask", "group"],
)
@pytest.mark.parametrize(
    "mask",
    [
        "head",
        ["head"],
        {"head"},
        1e-3,
        nnx.Param,
        {"body": "frozen", "head": "trained"},
        {"body": 1, "head": 2},
        {"body": np.ones(2, bool), "head": True},
        lambda params: dict.fromkeys(params, "decay"),
        lambda params: None,
    ],
)
def test_a_mask_of_anything_but_booleans_is_refused(make, mask):
    with pytest.raises(TypeError, match="mask must be True or False"):
        jax.eval_shape(make(mask).init, PARAMS)


def test_a_group_needs_a_mask():
    with pytest.raises(TypeError, match="but it is None"):
        jaxmp.ParamGroup(None, learning_rate=0.1)


def test_booleans_of_any_library_and_zero_and_one_select():
    params = dict.fromkeys("abcd", np.float32(1)) | {"absent": None}
    mask = {"a": np.False_, "b": jnp.array(True), "c": None, "d": 1, "absent": None}
    tx = jaxmp.adamw(0.5, weight_decay=1.0, mask=mask)
    grads = jax.tree.map(np.zeros_like, params)
    new, _ = jax.jit(lambda params: tx.step(grads, tx.init(params), params))(params)
    assert jax.tree.leaves(new) == [1, 0.5, 1, 0.5]
