"""Models that hold more than parameters: random streams, constant tables and written state."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from helpers import assert_close, assert_same_bits
from jaxmp import nn
from jaxmp.checkpoint.step_folder import read_notes
from jaxmp.engine import init, losses
from jaxmp.utils import trees

SHAPE = 8, 4, 16


class Probe(nnx.Module):
    """Adds its own weights through dropout, so that their gradient is its mask times two."""

    def __init__(self, rngs):
        self.weight, self.dropout = nnx.Param(jnp.ones(SHAPE)), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, rows):
        return self.dropout(nn.own_positions(self.weight[...][rows]))


class Probes(nn.StagedModel):
    def __init__(self):
        # Streams that start alike must still give different masks.
        self.first, self.second = Probe(nnx.Rngs(0)), Probe(nnx.Rngs(0))
        self.blocks = nnx.List(Probe(nnx.Rngs(0)) for _ in range(2))

    def begin(self, batch, keys):
        return self.first(batch) + self.second(batch)

    def run_block(self, block, stream, batch, keys):
        return stream + nnx.remat(Probe.__call__)(block, batch)

    def finish(self, stream, batch, keys):
        return stream.sum()

    def count(self, batch):
        return len(batch) / SHAPE[0]


ROWS = np.arange(SHAPE[0])


def masks_of(step, state):
    before = jax.device_get(step.unstack(state).params)
    state, _ = step(state, ROWS)
    after = jax.device_get(step.unstack(state).params)
    return state, np.stack(jax.tree.leaves(jax.tree.map(np.subtract, before, after)))


@functools.cache
def on_one_device(seed=0):
    step = jaxmp.make_train_step(Probes, optax.sgd(0.5), jaxmp.make_mesh(), seed=seed)
    state, first = masks_of(step, step.init())
    return np.stack([first, masks_of(step, state)[1]])


def test_masks_differ_by_seed_step_layer_sample_and_position():
    masks = np.stack([on_one_device(), on_one_device(seed=1)])
    assert set(masks.flat) == {0, 1}
    assert abs(masks.mean() - 0.5) < 0.02
    for axis, length in enumerate(masks.shape):
        slices = np.moveaxis(masks, axis, 0).reshape(length, -1)
        assert np.abs(np.corrcoef(slices) - np.eye(length)).max() < 0.2


def test_masks_are_the_same_on_any_mesh_and_after_a_resume(tmp_path):
    options = {"microbatches": 2, "sequence_parallel": True}
    step = jaxmp.make_train_step(Probes(), optax.sgd(0.5), jaxmp.make_mesh(2, 2, 2), **options)
    state = step.init()
    assert state.frozen is None
    assert step.evaluate(state, ROWS) == (4 * np.prod(SHAPE), 1)
    state, first = masks_of(step, state)
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state)
    step = jaxmp.make_train_step(Probes, optax.sgd(0.5), jaxmp.make_mesh(2, 2), zero_stage=3)
    state, second = masks_of(step, jaxmp.Checkpoints(tmp_path, step).restore())
    np.testing.assert_array_equal([first, second], on_one_device())
    model = step.model(state)
    assert not np.array_equal(*(model.first.dropout(jnp.ones(64)) for _ in range(2)))


class Plain(nnx.Module):
    """Is what a user has before jaxmp: a mean loss, with no keys and no count."""

    def __init__(self, rate=0.3):
        self.rngs = nnx.Rngs(0)

        def layer(rngs):
            shared = {"broadcast_dropout": False, "decode": False, "rngs": rngs}
            return nnx.MultiHeadAttention(2, 4, dropout_rate=rate, **shared)

        self.layers = nnx.vmap(layer)(nnx.Rngs(1).split(2))
        self.norm = nnx.BatchNorm(4, use_running_average=True, rngs=self.rngs)
        self.cos, self.noise = jnp.cos(jnp.arange(4.0)), rate

    def loss(self, batch):
        x = self.norm(batch) * self.cos
        x = nnx.scan(lambda x, layer: x + layer(x), out_axes=nnx.Carry)(x, self.layers)
        return jnp.square(x + self.noise * self.rngs.normal(x.shape)).mean()


X = np.random.default_rng(0).normal(size=(4, 3, 4)).astype("f4")


def test_a_plain_model_follows_flax_and_does_not_depend_on_the_mesh():
    def first_step(model, mesh, **options):
        step = jaxmp.make_train_step(model, optax.sgd(1.0), mesh, **options)
        state, metrics = step(step.init(), X)
        return metrics.loss, trees.by_path(state.params)

    loss, grads = nnx.jit(nnx.value_and_grad(Plain.loss))(model := Plain(0), X)
    expected = trees.by_path(jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), grads))
    found = first_step(Plain(0), jaxmp.make_mesh(2), microbatches=2)
    alone, spread = first_step(Plain, jaxmp.make_mesh()), first_step(Plain, jaxmp.make_mesh(4))
    for ours, theirs in ((found, (loss, expected)), (spread, alone)):
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), ours, theirs)
    assert abs(alone[0] - loss) > 0.01


class TakesRngs(nnx.Module):
    def __init__(self):
        self.weight, self.dropout = nnx.Param(jnp.ones(64)), nnx.Dropout(0.5)

    def loss(self, batch, rngs):
        return self.dropout(batch * self.weight[...], rngs=rngs).mean()


def test_a_loss_may_ask_for_rngs():
    step = jaxmp.make_train_step(TakesRngs, optax.sgd(64), jaxmp.make_mesh())
    state, batch = step.init(), np.ones((1, 64), "f4")
    assert step.evaluate(state, batch) == (1, 1)
    assert set(step(state, batch)[0].params["weight"].tolist()) == {-1, 1}


class Counted(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.ones(64))

    def count(self, batch):
        return len(batch)

    def dropped(self, batch, keys):
        return nn.dropout(batch * self.weight[...], 0.5, keys).sum()


@pytest.mark.parametrize(
    ("loss", "factor"),
    [
        (lambda m, x, dropout_keys=None, train=True: m.dropped(x, dropout_keys) * train, 1),
        (lambda m, x, dropout_keys, train=True: m.dropped(x, dropout_keys) * train, 1),
        (lambda m, x, key, train=False: m.dropped(x, key) * (1 + train), 1),
        (lambda m, x, keys, train: m.dropped(x, keys) * (1 + train), 2),
        (lambda m, x, train=False, keys=None: m.dropped(x, keys) * (1 + train), 2),
    ],
)
def test_a_model_with_count_gets_its_keys_by_position_if_it_can(loss, factor):
    model = type("Model", (Counted,), {"loss": loss})()
    batch, keys = np.ones((2, 64), "f4"), nn.sample_keys(jax.random.key(0), jnp.arange(2))
    assert losses.summed_loss(model, batch, keys) == factor * model.dropped(batch, keys)
    assert model.dropped(batch, keys) != model.dropped(batch, None)


Pair = collections.namedtuple("Pair", ["cos", "half"])


class Layer(nnx.Module):
    def __init__(self):
        self.weight, self.table = nnx.Param(jnp.ones(4)), jnp.arange(3.0)  # 3 is also the layers.
        self.held = nnx.data({"pair": Pair(jnp.cos(jnp.arange(4.0)), jnp.array(0.5))})

    def __call__(self, x):
        cos, half = self.held["pair"]
        assert (x.astype(jnp.bfloat16) * half).dtype == jnp.bfloat16
        return jnp.tanh(x * self.weight[...] + cos) * self.table.sum() * half


class Stacked(nnx.Module):
    def __init__(self, layer=lambda _: Layer()):
        self.layers = nnx.vmap(layer)(jnp.arange(3.0))
        self.noise = nnx.data((jax.random.key(1), np.float32([2])))

    def loss(self, batch):
        x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(batch, self.layers)
        return jnp.square(x + jax.random.normal(self.noise[0], (4,)) * self.noise[1]).mean()


@pytest.mark.parametrize("built", [False, True])
def test_tables_may_lie_in_stacked_layers_and_in_containers(built):
    step = jaxmp.make_train_step(Stacked() if built else Stacked, optax.sgd(1), jaxmp.make_mesh(2))
    state, metrics = step(step.init(), X)
    loss, grads = nnx.jit(nnx.value_and_grad(Stacked.loss))(Stacked(), X)
    assert_close((metrics.loss, metrics.grad_norm), (loss, optax.tree.norm(grads)), 1e-5)
    assert step.model(state).layers.table.shape == (3, 3)


def test_tracing_a_model_leaves_flax_as_it_was():
    def traced_arrays_are_state():
        found = []
        jax.eval_shape(lambda x: found.append(nnx.is_data(x)), X)
        return found

    before = traced_arrays_are_state()
    jaxmp.make_train_step(Stacked, optax.sgd(1), jaxmp.make_mesh())
    assert traced_arrays_are_state() == before


class Tables(nnx.Module, pytree=False):
    def __init__(self, seed, shared):
        generator = np.random.default_rng(seed)
        self.weight, self.shared = nnx.Param(jnp.ones(4)), shared
        self.order, self.keep = generator.permutation(4), jnp.arange(4) != seed
        self.shift, self.half = nnx.Variable(generator.normal(size=4)), nnx.Variable(0.5)

    def __call__(self, x, keys):
        x = jnp.where(self.keep, x[..., self.order] * self.weight[...], self.shift[...])
        return (x * self.shared.cos).astype(jnp.bfloat16) * self.half.get_value()


class Rotary(nnx.Module):
    def __init__(self, seed):
        self.cos = jnp.cos(jnp.arange(4.0) + seed)


def test_a_table_that_is_made_under_vmap_is_state_or_is_refused():
    """Flax takes a traced array for state on Python 3.12.15, and for a setting on 3.12.1."""
    build = functools.partial(init.as_module, lambda: Stacked(Rotary))
    if jax.vmap(lambda x: nnx.is_data(x))(jnp.zeros(1)).all():
        assert nnx.state(build())["layers"]["cos"].shape == (3, 4)
    else:
        with pytest.raises(
            TypeError, match=r"'layers/cos' was made under.*Wrap it in nnx.Variable"
        ):
            build()


class WithTables(nn.StagedModel):
    def __init__(self, seed=0):
        rotary, self.scale = Rotary(seed), jnp.array(2.0)
        self.blocks = nnx.List(Tables(seed + n, rotary) for n in range(2))

    def begin(self, batch, keys):
        return batch.astype(jnp.bfloat16) * self.scale

    def finish(self, stream, batch, keys):
        return jnp.square(stream.astype("f4")).sum()

    def count(self, batch):
        return len(batch)


def test_tables_train_under_a_pipeline_and_are_saved_with_the_weights(tmp_path):
    tx = optax.sgd(0.1)
    step = jaxmp.make_train_step(WithTables, tx, jaxmp.make_mesh(2, 1, 2), zero_stage=3)
    state, metrics = step(step.init(), X)
    loss, grads = nnx.jit(nnx.value_and_grad(lambda m: m.loss(X) / len(X)))(WithTables())
    assert_close((metrics.loss, metrics.grad_norm), (loss, optax.tree.norm(grads)), 1e-2)
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state)
    assert read_notes(tmp_path / "1") == {"format_version": 1, "table_rows": {}}
    other = jaxmp.make_train_step(nnx.eval_shape(lambda: WithTables(1)), tx, jaxmp.make_mesh())
    assert other.init(WithTables(1)).frozen["blocks"][0]["keep"].tolist() == [1, 0, 1, 1]
    restored = jaxmp.Checkpoints(tmp_path, other).restore()
    assert_same_bits(restored, step.unstack(state))
    assert_close(other.evaluate(restored, X), step.evaluate(state, X), 1e-6)
    model = other.model(restored)
    assert model.blocks[0].shared is model.blocks[1].shared
    assert model.blocks[1].order.tolist() == WithTables().blocks[1].order.tolist()


def test_a_lora_checkpoint_holds_the_tables_and_not_the_base(tmp_path):
    def make():
        lora = jaxmp.peft.LoRA(2, dropout=0.1, targets="value")
        return jaxmp.peft.apply(Plain(), lora)

    step = jaxmp.make_train_step(make, optax.sgd(1.0), jaxmp.make_mesh(2), zero_stage=3)
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state := step.init())
        assert_same_bits(checkpoints.restore(), state)
    assert read_notes(tmp_path / "0")["methods"][0]["targets"] == ["value"]
    merged = jaxmp.peft.merge(step.model(state))
    assert_close(nnx.state(merged, nnx.Param), nnx.state(Plain(), nnx.Param), 1e-6)


class Writes(nnx.Module):
    def __init__(self, write):
        self.weight, self.seen, self.total = nnx.Param(jnp.ones(4)), nnx.Cache(0), jnp.zeros(())
        self.write = write

    def loss(self, batch):
        nnx.remat(self.write)(self, batch)
        return (batch * self.weight[...]).mean()


def test_state_that_a_transform_only_hands_back_is_not_written():
    model = Writes(lambda model, batch: jax.debug.callback(lambda _: None, model.seen[...] + 1))
    traced = jaxmp.make_train_step(model, optax.sgd(1), jaxmp.make_mesh()).trace(X)
    assert list(traced.out_info[0].params) == ["weight"]


class TwoInputs(Plain):
    def loss(self, inputs, labels):
        return super().loss(inputs)


class NoMean(Writes):
    def loss(self, batch):
        return batch * self.weight[...]


class CountsWeights(Writes):
    def count(self, batch):
        return (batch * self.total).sum()


class Normalized(nnx.Module):
    def __init__(self):
        self.layer = nnx.WeightNorm(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))

    def loss(self, batch):
        return self.layer(batch).mean()


def training_norm():
    (model := Plain()).train()
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Writes(lambda m, x: m.seen.set_value(m.seen[...] + 1)), "writes to 'seen'"),
        (lambda: Writes(lambda m, x: m.seen.set_value(0)), "writes to 'seen'"),
        (lambda: Writes(lambda m, x: setattr(m, "total", x.sum())), "writes to 'total'"),
        (lambda: Writes(lambda m, x: m.weight.set_value(x[0, 0])), "writes to 'weight'"),
        (Normalized, "writes to 'layer/layer_instance/kernel'.*nnx.WeightNorm"),
        (training_norm, "BatchNorm 'norm' updates its statistics.*use_running_average=True"),
        (lambda: CountsWeights(None), "count may read only the batch"),
        (TwoInputs, r"takes \(inputs, labels\). Put all inputs in the batch"),
        (lambda: NoMean(None), "one number, the microbatch's mean"),
    ],
)
def test_what_would_be_dropped_or_guessed_is_refused(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxmp.make_train_step(model, optax.sgd(1), jaxmp.make_mesh()).trace(X)
