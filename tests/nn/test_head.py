import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gpus
import jaxmp
from helpers import as_float64, assert_close, bf16, f16, f32, random_tree
from jaxmp import Policy, nn
from jaxmp.nn import head
from kernel_cases import assert_rounded
from tiny_models import make_batch, make_model, mean_loss


def make_head(size, features, precision="fp32"):
    policy = Policy.from_name(precision)
    return nn.Embedding(size, features, policy=policy, rngs=nnx.Rngs(0), pad_to=128, bias=True)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("features", [16, 304], ids=["uneven chunks", "all logits"])
def test_the_loss_and_its_gradients_are_those_of_float64(features, on_gpu, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 128 * 128)
    embedding = make_head(100, features)
    x = random_tree({"x": (3, 100, features)}, f32, scale=80 / features**0.5)["x"]
    embedding.bias[...] = random_tree({"bias": (128,)}, f32)["bias"]
    mask = np.arange(300).reshape(3, 100) % 7 > 0
    targets = np.where(mask, np.arange(100), -100)

    def loss(embedding, x):
        return 3 * nn.head_loss(embedding, x, targets, mask)

    value, (grads, x_grad) = jax.jit(jax.value_and_grad(loss, (0, 1)))(embedding, x)
    rows, weight, bias = as_float64((x, embedding.weight[...], embedding.bias[...]))
    softmax = np.exp(rows @ weight.T + bias) * (np.arange(128) < 100)
    softmax /= softmax.sum(-1, keepdims=True)
    is_target = np.arange(128) == targets[..., None]
    dlogits = 3 * (softmax - is_target) * mask[..., None]
    assert_close(
        (value, jax.jit(loss)(embedding, x)), (-3 * np.log(softmax[is_target]).sum(),) * 2, 1e-6
    )
    expected = dlogits @ weight, np.einsum("spv,spf->vf", dlogits, rows), dlogits.sum((0, 1))
    assert_close((x_grad, grads.weight[...], grads.bias[...]), expected, 2e-6)


@pytest.mark.parametrize(("features", "rows"), [(8, 128), (320, 256)])
def test_only_a_chunk_of_logits_exists_at_once(features, rows, monkeypatch):
    """A chunk grows with the weight's gradient, but to no more than twice its size."""
    monkeypatch.setattr(head, "CHUNK_LOGITS", 128 * 1024)
    arguments = make_head(1024, features), jnp.zeros((512, features)), jnp.zeros(512, jnp.int32)
    text = jax.jit(jax.grad(nn.head_loss, (0, 1))).lower(*arguments).as_text()
    assert set(re.findall(r"<(\d+)x1024xf32", text)) - {"1", str(features)} == {str(rows)}


def test_a_large_table_with_few_tokens_and_bf16_gradients_has_no_fp32_copy(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 128 * 128)
    policy = dataclasses.replace(Policy.from_name("bf16-O2"), grad_dtype=bf16)
    table = nn.Embedding(256, 96, policy=policy, rngs=nnx.Rngs(0))
    ids = np.arange(160).reshape(2, 80) % 7

    def loss(table):
        return nn.head_loss(table, table(ids), ids)

    assert "<256x96xf32>" not in jax.jit(jax.grad(loss)).lower(table).as_text()


def test_the_rows_of_a_repeated_id_are_summed_in_fp32_before_one_rounding():
    policy = dataclasses.replace(Policy.from_name("bf16-O2"), grad_dtype=bf16)
    table = nn.Embedding(2048, 8, policy=policy, rngs=nnx.Rngs(0))
    ids = np.random.default_rng(0).choice([0, 5, 2047, -1, 2048], (2, 900))
    grad = random_tree({"x": (2, 900, 8)}, f32)["x"] + 1
    found = jax.jit(lambda table: jax.vjp(lambda t: t(ids), table)[1](grad))(table)[0].weight[...]
    expected = np.einsum("spv,spf->vf", ids[..., None] == np.arange(2048), as_float64(grad))
    assert_rounded(found, expected, bf16, floor=0)


def test_fp16_keeps_the_gradient_of_an_unlikely_token():
    embedding = make_head(2, 1, "fp16-O2")
    embedding.weight[...] = embedding.weight[...].at[:2, 0].set(f16([0, -20]))
    loss = lambda embedding, b: nn.head_loss(embedding, b["x"], b["targets"])  # noqa: E731
    _, grads = jaxmp.value_and_grad(loss)(embedding, {"x": f16([[1]]), "targets": jnp.int32([0])})
    assert grads.weight[1, 0] == pytest.approx(np.exp(-20), rel=0.01)  # fp16 ends at 6e-8.


def test_a_target_outside_the_vocabulary_gives_infinity_unless_it_is_masked():
    embedding, x, targets = make_head(5, 2), jnp.zeros((2, 2)), jnp.int32([4, 5])
    assert nn.head_loss(embedding, x, targets) == np.inf
    assert nn.head_loss(embedding, x, targets, jnp.array([1, 0])) == pytest.approx(np.log(5))
    with pytest.raises(ValueError, match=r"need targets of shape \(2,\)"):
        nn.head_loss(embedding, x, targets[:1])


@pytest.mark.parametrize(
    ("family", "method"), [("gpt", "head"), ("bert", "head"), ("t5", "logits")]
)
def test_the_loss_follows_a_subclass_that_changes_the_logits(family, method):
    model, batch = make_model(family=family), make_batch(2, family=family)
    owner = model if method == "head" else model.tokens
    original = type(owner)
    flatten = {method: lambda *arguments: 0 * getattr(original, method)(*arguments)}
    object.__setattr__(owner, "__class__", type("Uniform", (original,), flatten))
    batch.pop("sentence_order", None)
    assert jax.jit(mean_loss)(model, batch) == pytest.approx(np.log(model.config.vocab_size))


@pytest.mark.parametrize("features", [8, 256], ids=["chunks", "all logits"])
def test_a_vocabulary_split_over_the_tensor_axis_gives_one_devices_gradients(features, monkeypatch):
    """The last of the four ranks holds only padding."""
    monkeypatch.setattr(head, "CHUNK_LOGITS", 128 * 128)
    x, targets = random_tree({"x": (256, features)}, f32, scale=3)["x"], np.arange(256) + 44
    table = nn.Embedding(300, features, policy=Policy(), rngs=nnx.Rngs(0), pad_to=512, split=True)

    def gradients(table, x):
        return jax.value_and_grad(nn.head_loss, (0, 1))(table, x, targets, targets % 5 > 0)

    specs = jax.tree.map(lambda _: P("tensor"), table), P()
    mesh = jax.make_mesh((4,), ("tensor",), (jax.sharding.AxisType.Auto,))
    split = jax.shard_map(gradients, mesh=mesh, in_specs=specs, out_specs=(P(), specs))
    assert_close(jax.jit(split)(table, x), jax.jit(gradients)(table, x), 2e-6)
    mesh = gpus.mesh_of("9.0", 1, 4)
    arguments = jax.tree.map(
        lambda a, spec: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(mesh, spec)),
        (table, x),
        specs,
    )
    with gpus.attached("9.0"), jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(jax.shard_map(gradients, out_specs=(P(), specs))).trace(*arguments)
        assert gpus.kernels_in(traced) == {"softmax_statistics", "dlogits"}
