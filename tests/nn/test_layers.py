import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmp
from helpers import as_float64, assert_close, assert_same_bits, bf16, f16, f32, random_tree
from jaxmp import Policy, nn


def test_the_five_recipes():
    found = {n: Policy.from_name(n) for n in ("fp32", "bf16-O1", "bf16-O2", "fp16-O1", "fp16-O2")}
    pairs = [(f32, f32), (f32, bf16), (bf16, bf16), (f32, f16), (f16, f16)]
    assert list(found.values()) == [Policy(*pair, f32) for pair in pairs]
    assert [policy.needs_loss_scale for policy in found.values()] == [False] * 3 + [True] * 2
    assert len({Policy("bf16", "bfloat16", f32), Policy.from_name("BF16-o2")}) == 1
    with pytest.raises(ValueError, match="Use one of fp32, bf16-O1"):
        Policy.from_name("O2")
    for wrong in (jnp.int8, jnp.float64, "half precision", None):
        with pytest.raises(ValueError, match="compute_dtype cannot be"):
            Policy(f32, wrong, f32)


@pytest.mark.parametrize("recipe", ["bf16-O1", "fp16-O2"])
def test_a_policy_applies_to_a_users_model(recipe):
    rngs, policy = nnx.Rngs(0), Policy.from_name(recipe, grad_dtype=bf16)
    model = nnx.Sequential(
        nnx.Linear(4, 8, rngs=rngs),
        nnx.BatchNorm(8, use_running_average=True, rngs=rngs),
        nn.Linear(8, 8, policy=Policy(), rngs=rngs),
        nnx.LayerNorm(8, rngs=rngs),
    )
    x = random_tree({"x": (6, 4)}, f32)["x"]
    expected = model(x)
    assert policy.apply(model) is model
    assert model(x).dtype == policy.compute_dtype
    assert_close(model(x), expected, 2**-5)
    assert model.layers[1].mean.dtype == f32
    assert model.layers[2].policy == policy
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    _, grads = jaxmp.value_and_grad(lambda p, x: nnx.merge(graph, p, rest)(x).var())(params, x)
    assert {x.dtype for x in jax.tree.leaves(params)} == {policy.param_dtype}
    assert {x.dtype for x in jax.tree.leaves(grads)} == {jnp.dtype(bf16)}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("grad_dtype", "error"), [(f32, 1e-6), (f16, 2**-11), (bf16, 2**-8)])
def test_weight_gradients_are_computed_in_the_gradient_dtype(on_gpu, grad_dtype, error):
    layer = nn.Linear(24, 16, policy=Policy(bf16, bf16, grad_dtype), rngs=nnx.Rngs(0))
    batch = random_tree({"x": (64, 24), "cotangent": (64, 16)}, bf16)
    differentiate = jaxmp.value_and_grad(
        lambda layer, b: (layer(b["x"]).astype(f32) * b["cotangent"]).sum(),
        microbatches=2 if grad_dtype == f32 else 1,
        average=False,
    )
    _, grads = jax.jit(differentiate)(layer, batch)
    exact = as_float64(batch)
    assert grads.weight.dtype == grads.bias.dtype == grad_dtype
    assert_close(
        (grads.weight, grads.bias),
        (exact["x"].T @ exact["cotangent"], exact["cotangent"].sum(0)),
        error,
    )


def test_a_frequent_tokens_gradient_does_not_stick():
    embedding = nn.Embedding(3, 2, policy=Policy(bf16, bf16, bf16), rngs=nnx.Rngs(0))
    grads = jax.grad(lambda embedding: embedding(jnp.ones(512, jnp.int32)).sum())(embedding)
    assert grads.weight[...].tolist() == [[0, 0], [512, 512], [0, 0]]


def test_ids_outside_the_vocabulary_do_not_pass_unseen():
    embedding = nn.Embedding(5, 2, policy=Policy(), rngs=nnx.Rngs(0), pad_to=8)
    assert jnp.isnan(embedding(jnp.int32([-1, 4, 5, 8]))[:, 0]).tolist() == [
        True,
        False,
        True,
        True,
    ]
    losses = nn.cross_entropy(jnp.zeros((3, 8), bf16), jnp.int32([4, 5, -1]), vocab_size=5)
    np.testing.assert_allclose(losses, [np.log(5), np.inf, np.inf], rtol=1e-6)


def test_norm_statistics_are_fp32():
    norm = nn.LayerNorm(2, policy=Policy.from_name("fp16-O2"))
    assert norm(f16([[1000, 3000]])).tolist() == [[-1, 1]]  # The variance overflows fp16.


def test_dropout_depends_on_the_sample_and_the_position_alone():
    keys, ones = nn.sample_keys(jax.random.key(0), jnp.arange(4)), jnp.ones((4, 6, 512))
    full = nn.dropout(ones, 0.25, keys)
    assert_close(np.unique(full), np.array([0, 4 / 3]), 1e-6)
    assert (full == 0).mean() == pytest.approx(0.25, abs=0.015)
    assert len(np.unique(np.reshape(full, (24, -1)), axis=0)) == 24
    assert_same_bits(nn.dropout(ones[2:, :3], 0.25, keys[2:]), full[2:, :3])
    assert (nn.dropout(ones, 0.25, nn.fold_keys(keys, 1)) != full).any()
    assert nn.dropout(ones, 0.25, None) is ones


def test_dropout_masks_are_independent_along_features_and_positions():
    keys = nn.sample_keys(jax.random.key(1), jnp.arange(1))
    signs = np.sign(np.asarray(nn.dropout(jnp.ones((1, 1024, 1024)), 0.5, keys)[0]) - 1)
    for matrix in (signs, signs.T):
        correlations = (matrix @ matrix.T / 1024)[np.triu_indices(1024, 1)]
        assert correlations.std() * 32 == pytest.approx(1, abs=0.01)
        assert np.abs(correlations).max() * 32 < 6


def test_a_policy_applies_to_an_abstract_model():
    model = nnx.eval_shape(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    assert Policy.from_name("bf16-O2").apply(model).kernel.dtype == bf16
