"""Checks a Llama against float64, packed, cached, recomputed and on meshes outside the step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmp
import reference_llama
from helpers import assert_close
from jaxmp import nn, peft
from jaxmp.config.presets import preset
from jaxmp.models.pretrained import parameter_shapes
from tiny_models import CONFIGS, flat, logits_of, make_batch, make_model, mean_loss

SCALED = {"rope_factor": 4.0, "rope_original_positions": 64, "rope_theta": 100.0}
EVERYTHING = {"layers": 2, "qkv_bias": True, "qk_norm": True, "window": 3, "window_layers": (1,)}
VARIANTS = {
    "plain": {"kv_heads": None, "tie_embeddings": True, "output_bias": True, "mlp_bias": True},
    "linear": {"kv_heads": 1, "rope_scaling": "linear", "rope_factor": 4.0, "window": 100},
    "llama3": {"rope_scaling": "llama3", **SCALED},
    "yarn": {"rope_scaling": "yarn", "head_size": 16, **SCALED, **EVERYTHING},
}
IDS = np.random.default_rng(0).integers(0, 29, (1, 300), np.int32)


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_equal_float64s(name):
    model = make_model(family="llama", **VARIANTS[name])
    assert_close(logits_of(model, {"ids": IDS})[0], reference_llama.logits(model, IDS[0]), 2e-5)


def test_bf16_rounds_no_angle():
    """bf16 cannot count past 256, so a rotation by bf16 positions would be far off."""
    x = jnp.ones((1, 1, 1, 8), jnp.bfloat16)
    found = nn.Rotary()(x, np.array([[100_001]]))[0, 0, 0]
    expected = (1 + 1j) * np.exp(100_001j * 10_000.0 ** -(np.arange(4) / 4))
    assert found.dtype == jnp.bfloat16
    assert_close(found, np.hstack([expected.real, expected.imag]), 2**-8)


@pytest.mark.parametrize("methods", [(), (peft.PTuning(2, width=8),)], ids=["whole", "ptuning"])
def test_each_packed_sample_has_the_logits_that_it_has_alone(methods):
    model = make_model(family="llama", peft=methods, **EVERYTHING | {"window": 4})
    segment_ids = np.int32([[5] * 7 + [0] + [5] * 4])  # An id may come again.
    found = logits_of(model, {"ids": IDS[:, :12], "segment_ids": segment_ids})[0]
    prefix = model.prompt() if methods else None
    alone = [reference_llama.logits(model, x, prefix) for x in np.split(IDS[0, :12], [7, 8])]
    assert_close(found, np.concatenate(alone), 1e-5)


def test_fractional_positions_have_a_gradient():
    x = jnp.float32([1, 0]).reshape(1, 1, 1, 2)  # It turns into (cos, sin) of the position.
    found = jax.grad(lambda at: nn.Rotary()(x, at)[0, 0, 0, 1])(jnp.float32([[0.5]]))
    assert found.item() == pytest.approx(np.cos(0.5))


def test_wrong_arguments_are_named():
    model = make_model(family="llama")
    block, x = model.blocks[0], np.ones((1, 4, 32), "f4")
    with pytest.raises(ValueError, match=r"position_ids must have the ids' shape, \(1, 4\)"):
        jax.eval_shape(lambda: model(IDS[:, :4], position_ids=IDS[:, :1]))
    with pytest.raises(ValueError, match=r"segment_ids has the shape \(4,\)"):
        jax.eval_shape(lambda: block(x, segment_ids=IDS[0, :4]))
    with pytest.raises(TypeError, match="rotary is True"):
        nn.SelfAttention(8, 2, rotary=True, policy=model.policy, rngs=nnx.Rngs(0))
    modules = dict.fromkeys(
        ("attention", "attention_norm", "mlp", "mlp_norm", "cross_attention"), id
    )
    with pytest.raises(ValueError, match="and cross_attention_norm"):
        nn.Block(**modules, policy=model.policy)


def test_a_packed_gpt_restarts_its_learned_positions():
    model = make_model(peft=[peft.PTuning(2, width=8)], max_positions=10)
    found = logits_of(model, {"ids": IDS[:, :8], "segment_ids": np.int32([[0] * 4 + [1] * 4])})
    assert_close(found.reshape(2, 4, -1), logits_of(model, {"ids": IDS[0, :8].reshape(2, 4)}), 1e-6)


def test_the_gradient_predicts_float64s_change_of_the_loss():
    model, batch = make_model(family="llama", **VARIANTS["yarn"]), make_batch(1)
    grads = jax.jit(jax.grad(mean_loss))(model, batch)
    generator = np.random.default_rng(0)
    direction = jax.tree.map(lambda x: generator.normal(size=x.shape), model)

    def loss(step):
        moved = jax.tree.map(lambda x, d: np.asarray(x, "f8") + step * d, model, direction)
        logits = reference_llama.logits(moved, batch["ids"][0])
        return np.mean(np.log(np.exp(logits).sum(1)) - logits[range(8), batch["targets"][0]])

    expected = (loss(1e-6) - loss(-1e-6)) / 2e-6
    assert flat(grads) @ flat(direction) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("methods", [(), (peft.PTuning(2, width=8),)], ids=["whole", "ptuning"])
def test_cached_generation_picks_float64s_likeliest_tokens(methods):
    model = make_model(family="llama", peft=methods, **VARIANTS["yarn"] | {"window": 4})
    prompts = [IDS[0, :1].tolist(), IDS[0, 1:10].tolist()]
    answers = jaxmp.generate(model, prompts, max_tokens=12)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = reference_llama.logits(
            model, prompt + answer[:-1], model.prompt() if methods else None
        )
        assert logits.argmax(1)[-12:].tolist() == answer


@pytest.mark.parametrize("check_vma", [None, True, False], ids=["jit", "vma", "no-vma"])
def test_gradients_on_a_tensor_axis_outside_the_step(check_vma):
    """Each rank's heads give a part of the gradient of the norms that all heads share."""
    model = make_model(family="llama", qk_norm=True, window=3)
    batch, mesh = make_batch(2, family="llama"), jaxmp.make_mesh(data=1, tensor=2)
    run = jax.grad(lambda model: mean_loss(model, batch))
    expected = jax.jit(run)(model)
    with jax.set_mesh(mesh):
        like = nnx.eval_shape(lambda: model.config.build(policy=model.policy, rngs=nnx.Rngs(0)))
        structure = jax.tree.structure(model)
        specs = structure.unflatten([x.sharding.spec for x in jax.tree.leaves(like)])
        model = jax.device_put(model, specs)
        if check_vma is not None:
            run = jax.shard_map(run, out_specs=specs, check_vma=check_vma)
        assert_close(flat(jax.jit(run)(model)), flat(expected), 1e-5)


@pytest.mark.parametrize("family", ["gpt", "t5", "llama"])
def test_only_some_blocks_are_recomputed(family):
    layers = 3 if family == "t5" else 6
    config = dataclasses.replace(
        CONFIGS[family], layers=layers, checkpointing="full", checkpointed_layers=2
    )
    model = nnx.eval_shape(lambda: config.build(policy=jaxmp.Policy(), rngs=nnx.Rngs(0)))
    assert [block.checkpointing for block in model.blocks] == ["full", "none", "none"] * 2


@pytest.mark.parametrize(("name", "count"), [("1b", 1_235_814_400), ("8b", 8_030_261_248)])
def test_the_presets_have_the_published_numbers_of_parameters(name, count):
    shapes = parameter_shapes(preset(f"llama-{name}").model)
    assert sum(np.prod(shape) for shape in shapes.values()) == count


@pytest.mark.parametrize(
    ("changes", "tensor", "words"),
    [
        ({}, 4, "2 key-value heads do not divide among 4 tensor ranks. .* are 1, 2"),
        ({"kv_heads": 3}, 1, "Use 2 or 4 key-value heads"),
        ({"head_size": 7}, 1, "even head size"),
        ({"rope_theta": 1.0}, 1, "model.rope_theta must be above 1"),
        ({"rope_factor": 2.0}, 1, "no effect until you choose model.rope_scaling"),
        (VARIANTS["linear"] | {"rope_attention_factor": 2.0}, 1, "model.rope_scaling yarn"),
        ({"rope_original_positions": 64}, 1, "model.rope_scaling llama3 or yarn"),
        (VARIANTS["yarn"] | {"rope_beta_slow": 64.0}, 1, "must not be above"),
        ({"generation_config": {"top_k": 1}}, 1, "the text of a JSON object"),
        ({"rope_scaling": "dynamic"}, 1, "Use one of none, linear"),
        ({"rope_scaling": "yarn"}, 1, "needs model.rope_original_positions"),
        (VARIANTS["llama3"] | {"rope_low_freq_factor": 4.0}, 1, "must be below"),
        ({"window": 0}, 1, "model.window must be at least 1"),
        ({"window_layers": (0,)}, 1, "needs a model.window"),
        ({"window": 2, "window_layers": (1,)}, 1, "the blocks are 0 to 0"),
        ({"checkpointed_layers": 1}, 1, "needs model.checkpointing"),
        ({"checkpointed_layers": 2, "checkpointing": "full"}, 1, "only 1 blocks"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, tensor, words):
    with pytest.raises(ValueError, match=words):
        dataclasses.replace(CONFIGS["llama"], **changes).check(tensor)


def test_an_attention_that_cannot_take_segments_is_not_run_without_them():
    class Older(nn.SelfAttention):
        def __call__(self, x, keys=None, *, mask=None, position_bias=None, cache=None):
            return x

    model = make_model()
    model.blocks[0].attention = Older(32, 4, policy=model.policy, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="segment_ids"):
        jax.eval_shape(mean_loss, model, make_batch(family="llama"))
