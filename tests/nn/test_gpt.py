import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxmp
import reference_gpt
from helpers import as_float64, assert_close, assert_same_bits, cast, equations, f32, put
from jaxmp import nn
from jaxmp.models import GPT
from jaxmp.parallel.weight import tensor_spec
from tiny_models import CONFIG, flat, make_batch, make_model, params_of

BATCH = make_batch()
# Sixteen roundings of the compute dtype.
TOLERANCES = {"fp32": 2e-6, "bf16-O1": 2**-5, "bf16-O2": 2**-5, "fp16-O1": 2**-8, "fp16-O2": 2**-8}


def mean_loss(model, batch, keys=None):
    return model.loss(batch, keys) / model.count(batch).astype(f32)


def reference_gradients(model, batch=BATCH):
    differentiate = jax.jit(jax.value_and_grad(reference_gpt.mean_loss), static_argnums=2)
    with jax.default_matmul_precision("highest"):
        return differentiate(cast(params_of(model), f32), batch, model.config)


@pytest.mark.parametrize("tied", [True, False])
def test_logits_match_float64(tied):
    model = make_model(tie_embeddings=tied, layers=2)
    expected = reference_gpt.logits(as_float64(params_of(model)), BATCH["ids"][:, :5], model.config)
    assert_close(jax.jit(GPT.__call__)(model, BATCH["ids"][:, :5]), expected, 2e-6)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_every_recipe_has_the_reference_gradients_and_no_silent_promotion(precision):
    model = make_model(precision)
    with jax.numpy_dtype_promotion("strict"):
        loss, grads = jax.jit(jaxmp.value_and_grad(mean_loss))(model, BATCH)
        logits = jax.eval_shape(GPT.__call__, model, BATCH["ids"])
    expected = reference_gradients(model)
    assert {x.dtype for x in jax.tree.leaves(model)} == {model.policy.param_dtype}
    assert {x.dtype for x in jax.tree.leaves(grads)} == {jnp.dtype(f32)}
    assert logits.dtype == model.policy.compute_dtype
    assert_close(
        (loss, flat(params_of(grads))), (expected[0], flat(expected[1])), TOLERANCES[precision]
    )
    assert not grads.tokens.weight[CONFIG.vocab_size :].any()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16-O2", "fp16-O2"])
def test_cudnn_attention_has_the_reference_gradients(precision):
    model = make_model(
        precision, hidden=128, heads=2, sequence_length=64, init_std=0.05, checkpointing="selective"
    )
    batch = make_batch(positions=64)
    compiled = jax.jit(jaxmp.value_and_grad(mean_loss)).lower(model, batch).compile()
    assert "cudnn$fmha" in compiled.as_text()
    grads = params_of(compiled(model, batch)[1])
    assert_close(flat(grads), flat(reference_gradients(model, batch)[1]), TOLERANCES[precision])


def test_checkpointing_changes_what_is_kept_and_not_the_gradient():
    keys, kept, gradients = nn.sample_keys(jax.random.key(0), jnp.arange(12)), [], []
    for checkpointing in ("none", "selective", "full"):
        model = make_model(checkpointing=checkpointing, dropout=0.1, attention_dropout=0.1)
        residuals = jax.eval_shape(
            lambda m: jax.vjp(lambda m: mean_loss(m, BATCH, keys), m)[1], model
        )
        kept.append(
            sum(x.size for x in jax.tree.leaves(residuals) if x.shape[:1] in ((12,), (96,)))
        )
        gradients.append(flat(jax.jit(jax.grad(mean_loss))(model, BATCH, keys)))
    linear_outputs = 96 * (4 * 32 + 128)  # All but the last, which nothing in the block needs.
    assert kept[0] > kept[1] == kept[2] + linear_outputs
    assert_close(gradients[1:], [gradients[0]] * 2, 1e-6)


@pytest.mark.parametrize("fp32_residual", [True, False])
def test_the_residual_streams_dtype(fp32_residual):
    model = make_model("bf16-O2", fp32_residual=fp32_residual)
    hidden = jax.eval_shape(lambda: model.blocks[0](model.begin(BATCH)))
    assert hidden.dtype == ("float32" if fp32_residual else "bfloat16")
    jaxpr = jax.make_jaxpr(GPT.__call__)(model, BATCH["ids"]).jaxpr
    matmuls = [e for e in equations(jaxpr) if e.primitive.name == "dot_general"]
    assert {str(x.aval.dtype) for e in matmuls for x in e.invars} == {"bfloat16"}


def test_masked_tokens_do_not_count():
    model, mask = make_model(), np.broadcast_to(np.arange(8) < 3, (12, 8))
    short = {name: x[:, :3] for name, x in BATCH.items()}
    masked = BATCH | {"mask": mask, "targets": np.where(mask, BATCH["targets"], -100)}
    assert_close(jax.jit(mean_loss)(model, masked), jax.jit(mean_loss)(model, short), 1e-6)


def test_weights_are_created_sharded_with_one_devices_values():
    def new():
        return GPT(CONFIG, policy=jaxmp.Policy(), rngs=nnx.Rngs(3))

    with jax.set_mesh(jaxmp.make_mesh(data=2, tensor=4)):
        model = new()
    assert model.blocks[0].mlp.up.weight[...].addressable_shards[0].data.shape == (32, 32)
    assert_same_bits(model, new())


@pytest.mark.parametrize("way", ["jit", "shard_map", "value_and_grad"])
def test_the_model_works_in_a_users_own_program(way):
    model, mesh = make_model(), jaxmp.make_mesh(data=2, tensor=2)
    is_weight = lambda x: isinstance(x, nn.Weight)  # noqa: E731
    specs = jax.tree.map(lambda w: w.replace(tensor_spec(w.tensor_dim)), model, is_leaf=is_weight)
    on_device = lambda m, b: jax.lax.pmean(mean_loss(m, b), "data")  # noqa: E731
    differentiate = {
        "jit": jax.grad(mean_loss),
        "shard_map": jax.shard_map(jax.grad(on_device), out_specs=specs),
        "value_and_grad": lambda *args: jaxmp.value_and_grad(mean_loss, data_axis="data")(*args)[1],
    }[way]
    with jax.set_mesh(mesh):
        grads = jax.jit(differentiate)(put(model, mesh, specs), put(BATCH, mesh, P("data")))
    assert_close(flat(params_of(grads)), flat(reference_gradients(model)[1]), 2e-6)


def test_bad_models_and_inputs_are_named():
    with pytest.raises(ValueError, match=r"model\.hidden 32 does not divide by model\.heads 5"):
        make_model(heads=5)
    with pytest.raises(ValueError, match=r"model\.dropout must be"):
        make_model(dropout=1.0)
    with pytest.raises(ValueError, match="cuDNN attention needs a 16-bit"):
        make_model(attention="cudnn")
    with pytest.raises(ValueError, match="up to 8 positions"):
        make_model()(np.zeros((1, 9), np.int32))
    with pytest.raises(TypeError, match="must be integers"):
        make_model()(np.zeros((1, 8), np.float32))
