"""The training step and its checkpoints, for a model with adapters."""

import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from orbax.checkpoint import v1 as ocp

import jaxmp
from helpers import PEERS, assert_close, assert_same_bits
from jaxmp import peft
from jaxmp.models import GPTConfig
from jaxmp.utils import trees
from tiny_models import flat, make_batch, make_model, mean_loss

BATCH = make_batch(4, positions=6)
LORA = peft.LoRA(rank=3, targets=("attention", "mlp"))
PROMPTED = peft.Adapters(5), peft.PTuning(2, "mlp", 12)


def host(tree):
    return {path: np.array(x) for path, x in trees.by_path(tree).items()}


def reference_gradient(methods, precision):
    """Returns the fp32 gradient at the weights as the recipe rounds them."""
    model = jaxmp.Policy().apply(make_model(precision, peft=methods))
    return nnx.jit(nnx.grad(mean_loss))(model, BATCH)


@pytest.mark.parametrize(
    ("precision", "method"),
    [("fp32", LORA), ("bf16-O1", "ia3"), ("bf16-O2", LORA), ("fp16-O1", LORA), ("fp16-O2", "ia3")],
)
def test_a_step_with_decay_changes_the_adapters_and_nothing_else(precision, method):
    model = make_model(precision, peft=(method, *PROMPTED))
    scale = 128.0 if model.policy.needs_loss_scale else None
    tx = jaxmp.adamw(0.02, weight_decay=0.1, loss_scale=scale)
    frozen, before = host(nnx.state(model, peft.Frozen)), host(nnx.state(model, nnx.Param))
    step = jaxmp.make_train_step(model, tx, jaxmp.make_mesh(), microbatches=2)
    state, _ = step(step.init(), BATCH)
    assert ("prompt", "table") in frozen
    assert_same_bits(host(state.frozen), frozen)
    assert host(state.optimizer.mu).keys() == before.keys()
    for path, x in host(state.params).items():
        assert x.dtype == model.policy.param_dtype
        assert not np.array_equal(x, before[path])
    expected = flat(host(reference_gradient((method, *PROMPTED), precision)))
    error = np.linalg.norm(10 * flat(host(state.optimizer.mu)) - expected)
    assert error < 16 * jax.numpy.finfo(model.policy.compute_dtype).eps * np.linalg.norm(expected)


@pytest.mark.parametrize("pipeline", [1, 2])
def test_the_base_gets_no_gradient_matmul_and_no_buffer(pipeline):
    """Gradients are fp32, and nothing else has the shape of one of the base's bf16 matrices."""
    config = GPTConfig(2, 32, 4, sequence_length=8, vocab_size=29, pad_vocab_to=8)

    def gradient_operations(methods):
        def build():
            model = config.build(policy=jaxmp.Policy.from_name("bf16-O2"), rngs=nnx.Rngs(0))
            return peft.apply(model, *methods) if methods else model

        mesh = jaxmp.make_mesh(pipeline=pipeline)
        step = jaxmp.make_train_step(build, jaxmp.adamw(0.1), mesh, microbatches=2)
        text = step.lower(step.abstract_state(), BATCH).as_text()
        return set(re.findall(r"stablehlo\.(\w+).*tensor<(?:32x32|32x128|128x32)xf32>\n", text))

    assert {"dot_general", "add"} <= gradient_operations(())
    assert gradient_operations((LORA, *PROMPTED)) == set()


def test_a_frozen_layer_keeps_no_input_for_the_backward_pass():
    def kept(model):
        _, pullback = jax.vjp(model.blocks[0].mlp.down, np.ones((2, 3, 128), "f4"))
        return {x.shape for x in jax.tree.leaves(pullback)}

    assert (6, 128) in kept(make_model())
    assert kept(peft.apply(make_model(), "lora")) == {(128, 32)}


def tuned_step(tx=None, **mesh):
    pretrained = jaxmp.open_pretrained(PEERS / "gpt")

    def build():
        model = pretrained.config.build(policy=jaxmp.Policy.from_name("bf16-O2"), rngs=nnx.Rngs(0))
        return peft.apply(model, peft.Adapters(4), peft.PTuning(2, "lstm", 4))

    tx = tx or jaxmp.adamw(0.05, shard_axis="data")
    return pretrained, jaxmp.make_train_step(build, tx, jaxmp.make_mesh(**mesh))


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_checkpoint_has_the_adapter_and_a_fresh_table_and_knows_its_base(tmp_path, monkeypatch):
    base, step = tuned_step()
    first = step.init(pretrained=base)
    stale = np.array(first.frozen["prompt"]["table"])
    state, _ = step(first, BATCH)
    model = step.model(state)
    table = model.prompt.table[...]
    assert not np.array_equal(table, stale)
    assert_same_bits(table, jax.jit(lambda x: x())(model.prompt.encoder))
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state)
    stored = ocp.load(tmp_path / "1")
    assert_same_bits(stored.pop("frozen.prompt.table"), table)
    assert all("adapters" in name or "encoder" in name or not x.ndim for name, x in stored.items())

    _, other = tuned_step(data=2, tensor=2, pipeline=2)
    with jaxmp.Checkpoints(tmp_path, other) as checkpoints:
        restored = other.unstack(checkpoints.restore(base=base))
        assert_same_bits(restored[:3], state[:3])
        assert_same_bits(host(restored.frozen), host(nnx.state(model, peft.Frozen)))
        weights = dict(base.weights())
        path = ("blocks", "1", "mlp", "up", "weight")
        weights[path] = weights[path][:, ::-1]  # The same values, elsewhere.
        with pytest.raises(ValueError, match="another base than changed"):
            checkpoints.restore(base=type(base)("changed", base.config, lambda _: weights))

    total, _ = step.evaluate(state, BATCH)
    monkeypatch.setattr(step.frozen_plan, "refreshed", lambda state: state.frozen)
    assert step.evaluate(state, BATCH)[0] != total  # So evaluation reads the table.
    state.frozen["prompt"]["table"] = table
    assert step.evaluate(state, BATCH)[0] == total


def test_a_checkpoint_is_refused_under_another_alpha(tmp_path):
    def step(**settings):
        model = make_model(peft=(peft.LoRA(np.int64(2), **settings),))
        return jaxmp.make_train_step(model, jaxmp.adamw(0.1), jaxmp.make_mesh())

    with jaxmp.Checkpoints(tmp_path, first := step(alpha=np.float32(4))) as checkpoints:
        checkpoints.save(state := first.init())
    with jaxmp.Checkpoints(tmp_path, step(alpha=4, dropout=0.1)) as checkpoints:
        assert_same_bits(checkpoints.restore(), state)
    other = jaxmp.Checkpoints(tmp_path, step(alpha=8))
    with other, pytest.raises(ValueError, match=r"'alpha': 4\.0.*'alpha': 8"):
        other.restore()


def test_an_optax_chain_sees_only_the_adapters_of_a_pipeline():
    tx = optax.chain(optax.add_decayed_weights(0.1), optax.scale_by_trust_ratio(), optax.sgd(0.1))
    found = []
    for pipeline in (1, 2):
        model = make_model(layers=2, peft=(peft.LoRA(2, targets="blocks.1.mlp"),))
        step = jaxmp.make_train_step(model, tx, jaxmp.make_mesh(pipeline=pipeline))
        found.append(host(nnx.state(step.model(step(step.init(), BATCH)[0]))))
    assert_close(*found, 1e-5)
    assert_same_bits(found[1]["tokens", "weight"], model.tokens.weight[...])


@pytest.mark.parametrize(
    ("made_with", "given", "message"),
    [
        ({}, {"peft": ("lora",)}, r"adapters \[\{'kind': 'lora'.*made with \[\]"),
        ({"peft": ("lora",)}, {}, r"adapters \[\], but"),
        ({"peft": (peft.LoRA(alpha=1),)}, {"peft": ("lora",)}, "'alpha': 16.*'alpha': 1,"),
        ({"layers": 1}, {"layers": 2}, r"blocks.1.* in this model, but missing in the step's"),
        ({"precision": "bf16-O2"}, {}, r"is float32\[32\] in this model, but bfloat16\[32\]"),
    ],
)
def test_a_step_starts_only_from_a_model_like_its_own(made_with, given, message):
    step = jaxmp.make_train_step(make_model(**made_with), jaxmp.adamw(0.1), jaxmp.make_mesh())
    with pytest.raises(ValueError, match=message):
        step.init(make_model(**given))


def test_adapters_that_come_after_the_step_are_refused():
    model, pretrained = jaxmp.load_pretrained(PEERS / "gpt"), jaxmp.open_pretrained(PEERS / "gpt")
    step = jaxmp.make_train_step(model, jaxmp.adamw(0.1), jaxmp.make_mesh())
    peft.apply(model, "lora")
    for start in ({}, {"pretrained": pretrained}):
        with pytest.raises(ValueError, match="before make_train_step"):
            step.init(**start)


def test_loading_within_the_models_function_is_refused():
    with pytest.raises(ValueError, match="open_pretrained"):
        jaxmp.make_train_step(
            lambda: jaxmp.load_pretrained(PEERS / "gpt"), jaxmp.adamw(0.1), jaxmp.make_mesh()
        )


def test_a_base_is_restored_from_its_folder_or_from_a_plain_model(tmp_path):
    base, step = tuned_step()
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state := step.init(pretrained=base))
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        for given in (str(PEERS / "gpt"), jaxmp.load_pretrained(PEERS / "gpt", "bf16-O2")):
            assert_same_bits(step.model(checkpoints.restore(base=given)), step.model(state))
        with pytest.raises(ValueError, match="same size and Policy"):
            checkpoints.restore(base=jaxmp.load_pretrained(PEERS / "gpt"))


def test_a_merged_model_shares_no_array_with_the_state():
    step = jaxmp.make_train_step(make_model(peft=("lora",)), jaxmp.adamw(0.1), jaxmp.make_mesh())
    before = host((state := step.init()).frozen)
    for x in jax.tree.leaves(peft.merge(step.model(state))):
        x.delete()  # As training it would.
    assert_same_bits(host(state.frozen), before)
