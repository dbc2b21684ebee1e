"""Users' own models and optimizers over a pipeline, against known answers and plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from helpers import assert_close, assert_same_bits, via_updates
from jaxmp import nn
from jaxmp.nn.derived import DerivingModule
from jaxmp.utils import trees

POLICY = jaxmp.Policy()


class Scale(nnx.Module):
    def __init__(self, value=1.0):
        self.by = nn.Weight(jnp.float32(value))

    def __call__(self, x, keys):
        return x * self.by[...]


class Tied(nn.StagedModel):
    """The gradient of `embedding` is the batch's "first" from `begin` plus "last" from `finish`."""

    def __init__(self, size=1, layers=2):
        self.embedding = nn.Weight(jnp.zeros(size))
        self.blocks = nnx.List(Scale() for _ in range(layers))

    def begin(self, batch, keys):
        return batch["first"] * self.embedding[...]

    def finish(self, stream, batch, keys):
        return (stream + batch["last"] * self.embedding[...] + batch.get("loss", 0)).sum()

    def count(self, batch):
        return batch["counts"].sum() if "counts" in batch else len(batch["first"])


def one_step(model, tx, mesh, batch, **options):
    step = jaxmp.make_train_step(model, tx, mesh, **options)
    return step(step.init(), jax.tree.map(np.float32, batch, is_leaf=lambda x: isinstance(x, list)))


def test_a_tied_embedding_gets_both_stages_gradients_on_every_copy():
    batch = {"first": [[1], [2]], "last": [[4], [8]]}
    state, _ = one_step(Tied(), optax.sgd(1.0), jaxmp.make_mesh(2, 1, 2), batch)
    assert [shard.data.item() for shard in state.params["embedding"].addressable_shards] == [
        -7.5
    ] * 4


@pytest.mark.parametrize("stages", [1, 2])
def test_a_tied_gradient_counts_once_in_the_norm(stages):
    batch, mesh = {"first": [[1, 3]], "last": [[2, 1]]}, jaxmp.make_mesh(pipeline=stages)
    assert one_step(Tied(2), jaxmp.adamw(0.1, clip_norm=1), mesh, batch)[1].grad_norm == 5


def test_the_loss_is_the_mean_over_all_tokens_with_fewer_microbatches_than_stages():
    batch = {"first": [[0]] * 3, "last": [[0]] * 3, "loss": [[4], [3], [0]], "counts": [1, 3, 0]}
    mesh = jaxmp.make_mesh(pipeline=4)
    assert one_step(Tied(1, 4), optax.sgd(0), mesh, batch, microbatches=3)[1].loss == 1.75


def test_one_stages_overflow_makes_all_skip():
    tx = jaxmp.adamw(0.1, shard_axis="data", loss_scale=jaxmp.DynamicLossScale(8, hysteresis=1))
    model = Tied(2)
    model.embedding[...], model.blocks[0].by[...] = jnp.ones(2), jnp.float32(0)
    step = jaxmp.make_train_step(model, tx, jaxmp.make_mesh(2, 1, 2))
    before = jax.device_get(state := step.init())
    # Only the first block's gradient, on the second data rank, overflows.
    batch = {"first": np.float32([[1, 1], [3e38, 1]]), "last": np.ones((2, 2), "f4")}
    state, metrics = step(state, batch)
    assert metrics.skipped
    assert np.isfinite(metrics.loss)
    assert_same_bits((state.params, state.optimizer[:3]), (before.params, before.optimizer[:3]))
    assert {x.data.item() for x in state.optimizer.loss_scale.scale.addressable_shards} == {4}


def test_each_rank_holds_its_own_interleaved_layers():
    def make():
        model = Tied(layers=0)
        model.blocks.extend(Scale(number) for number in range(8))
        return model

    mesh = jaxmp.make_mesh(pipeline=2)
    step = jaxmp.make_train_step(make, optax.sgd(0), mesh, virtual_stages=2)
    state = step.init()
    shards = [x.addressable_shards[0] for x in jax.tree.leaves(state.params["blocks"])]
    assert sorted(shard.data.item() for shard in shards) == [0, 1, 4, 5]
    assert {shard.device for shard in shards} == {mesh.devices.flat[0]}
    assert [block.by[...] for block in step.model(state).blocks] == list(range(8))
    assert_same_bits(step.stack(jax.device_get(step.unstack(state))), state)


class Mixer(nnx.Module):
    """Has unsplit parameters within the tensor region and outside it, and mixes tokens."""

    def __init__(self, rngs, inner, shared_norm=None):
        shared = {"policy": POLICY, "rngs": rngs, "init_std": 0.3}
        self.norm = shared_norm or nnx.LayerNorm(8, rngs=rngs)
        self.up = nn.Linear(8, inner, split="column", **shared)
        self.slope = nnx.Param(jax.random.uniform(rngs.params(), ()) + 1)
        self.down = nn.Linear(inner, 8, split="row", **shared)
        self.unused = nn.Weight(jnp.ones(3))

    def __call__(self, x, memory, gain, mask, keys):
        inner = jnp.tanh(self.slope[...] * self.up(self.norm(x + memory)))
        inner = jax.checkpoint(lambda x, keys: nn.dropout(x, 0.2, keys, split=-1))(inner, keys)
        x = x + gain * self.down(inner)
        return nn.own_positions(jnp.cumsum(nn.gather_positions(x), 1) * mask[..., None]) / 2


class Uneven(nn.StagedModel):
    """Has blocks of two widths, a norm that two of them share, and two arrays as hidden states."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.tokens = nn.Embedding(12, 8, policy=POLICY, rngs=rngs, split=True, init_std=0.5)
        self.gain = nn.Weight(jnp.full(8, 0.5, jnp.float32))
        self.unused = nn.Weight(jnp.ones(4))
        norm = nnx.LayerNorm(8, rngs=rngs)
        kinds = [(16, norm), (16, None), (4, None), (16, None), (4, norm)]
        self.blocks = nnx.List(Mixer(rngs, *kind) for kind in kinds)
        self.head = nn.Linear(8, 12, policy=POLICY, rngs=rngs, split="column", init_std=0.3)

    def begin(self, batch, keys):
        x = self.tokens(batch["ids"])
        return {"x": x, "memory": jnp.sin(x)}

    def run_block(self, block, stream, batch, keys):
        again = self.tokens(nn.own_positions(batch["ids"]))
        x = block(stream["x"], stream["memory"] + again, self.gain[...], batch["mask"], keys)
        return stream | {"x": x}

    def finish(self, stream, batch, keys):
        pooled = nn.dropout(stream["x"], 0.2, keys).mean(1)
        logits = self.head(pooled)
        penalty = 0.1 * nn.tensor_sum(jnp.square(logits).sum())
        return nn.cross_entropy(nn.gather_columns(logits), batch["labels"]).sum() + penalty

    def count(self, batch):
        return len(batch["labels"])


def uneven_batch():
    generator = np.random.default_rng(0)
    ids = generator.integers(0, 12, (12, 4), np.int32)
    return {"ids": ids, "labels": ids[:, 0], "mask": np.float32(generator.random((12, 4)) > 0.2)}


@jax.jit
def plain_gradient(params, number):
    graph, variables = nnx.split(nnx.eval_shape(Uneven))
    keys = nn.sample_keys(jax.random.fold_in(jax.random.key(0), number), jnp.arange(12))

    def loss(params):
        model = nnx.merge(graph, trees.rebuild(variables, trees.by_path(params)))
        return model.loss(uneven_batch(), keys) / 12

    return jax.grad(loss)(params)


def plain_steps(tx, steps):
    params = nnx.to_pure_dict(nnx.state(Uneven()))
    state, step = tx.init(params), jax.jit(via_updates(tx))
    for number in range(steps):
        params, state = step(plain_gradient(params, number), state, params)
    return params


def only_block_1(params):
    return trees.rebuild(
        params, {path: path[:2] == ("blocks", "1") for path in trees.by_path(params)}
    )


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


BY_LAYER = optax.chain(optax.clip_by_global_norm(0.1), optax.lamb(0.01, eps=1e-3))
BY_UNIT = optax.adaptive_grad_clip(0.01)
ADAM = {"eps": 1e-3, "weight_decay": 1.0}


@pytest.mark.parametrize(
    ("sizes", "options", "ours", "theirs"),
    [
        pytest.param(
            (2, 2, 2),
            {"sequence_parallel": True, "virtual_stages": 2, "microbatches": 3},
            jaxmp.adamw(0.01, mask=matrices, shard_axis="data", **ADAM),
            optax.adamw(0.01, mask=matrices, **ADAM),
            marks=pytest.mark.slow,  # test_meshes.py has this mesh.
        ),
        (
            (2, 2, 2),
            {"stage_layers": [1, 4], "microbatches": 2},
            optax.chain(BY_UNIT, jaxmp.adamw(0.01, shard_axis="data", **ADAM)),
            optax.chain(BY_UNIT, optax.adamw(0.01, **ADAM)),
        ),
        (
            (2, 1, 3),
            {"stage_layers": np.array([0, 5, 0])},
            jaxmp.with_master_weights(BY_LAYER, shard_axis="data"),
            BY_LAYER,
        ),
        (
            (1, 1, 2),
            {},
            jaxmp.adamw(0.01, mask=only_block_1, **ADAM),
            optax.adamw(0.01, mask=only_block_1, **ADAM),
        ),
    ],
    ids=["interleaved", "a chain", "empty stages and norms by layer", "a mask that splits a stack"],
)
def test_an_uneven_model_follows_plain_jax_and_optax(sizes, options, ours, theirs):
    step = jaxmp.make_train_step(Uneven, ours, jaxmp.make_mesh(*sizes), **options)
    state = step.init()
    for _ in range(3):
        state, _ = step(state, uneven_batch())
    assert_close(step.unstack(state).params, plain_steps(theirs, 3), 1e-4)


def test_evaluation_takes_a_users_measure():
    def measure(model, stream, batch):
        return {"sum": stream.sum(), "rows": len(stream), "embedding": model.embedding[...].sum()}

    model = Tied()
    model.embedding[...], model.blocks[1].by[...] = jnp.ones(1), jnp.float32(3)
    step = jaxmp.make_train_step(model, optax.sgd(0), jaxmp.make_mesh(2, 2, 2), microbatches=4)
    batch = {"first": np.float32([[1], [2], [3], [4]])}
    found = step.evaluate(step.init(), batch, measure, microbatches=2)
    assert found == ({"sum": 30, "rows": 4, "embedding": 4}, 4)


class Doubled(DerivingModule):
    derived = ("double",)

    def __init__(self):
        self.by, self.double = nn.Weight(jnp.ones(1)), jaxmp.peft.Frozen(jnp.zeros(1))

    def refresh(self):
        self.double.set_value(2 * self.by[...])

    def __call__(self):
        return self.double[...] + 100 if self.reads_derived else 2 * self.by[...]

    def check_mesh(self, mesh):
        if mesh.shape["tensor"] > 1:
            raise ValueError("Doubled takes no tensor axis.")


class WithHooks(nnx.Module):
    def __init__(self):
        self.inner = Doubled()

    def loss(self, batch, keys):
        return (self.inner() * batch).sum()

    def count(self, batch):
        return len(batch)


def test_any_module_can_check_the_mesh_and_derive_values_for_evaluation():
    with pytest.raises(ValueError, match="Doubled takes no tensor axis"):
        jaxmp.make_train_step(WithHooks(), optax.sgd(1), jaxmp.make_mesh(tensor=2))
    step = jaxmp.make_train_step(WithHooks(), optax.sgd(1), jaxmp.make_mesh())
    state, metrics = step(step.init(), batch := np.float32([[3]]))
    assert metrics.loss == 2 * 1 * 3
    assert step.evaluate(state, batch) == ((2 * (1 - 6) + 100) * 3, 1)


class OwnOrder(Tied):
    def loss(self, batch, keys):
        return 2 * super().loss(batch, keys)


class Grows(Tied):
    def run_block(self, block, stream, batch, keys):
        return jnp.tile(stream, 2)


class SendsIds(Tied):
    def begin(self, batch, keys):
        return batch["first"].astype(int)

    def run_block(self, block, stream, batch, keys):
        return stream


class NoSum(Tied):
    def finish(self, stream, batch, keys):
        return stream


class Split(Tied):
    def __init__(self, block=Scale):
        self.embedding = nn.Weight(jnp.zeros(2), tensor_dim=0)
        self.blocks = nnx.List([block(), block()])


def test_flaxs_layers_that_mix_tokens_get_a_warning_under_sequence_parallelism():
    model, mesh = Split(lambda: nnx.Conv(1, 1, 3, rngs=nnx.Rngs(0))), jaxmp.make_mesh(tensor=2)
    with pytest.warns(UserWarning, match="nnx.Conv, which mixes tokens"):
        jaxmp.make_train_step(model, optax.sgd(1), mesh, sequence_parallel=True)


def test_a_step_leaves_the_arrays_that_a_models_function_closes_over():
    pretrained = jnp.ones(1)

    def make():
        model = Tied()
        model.embedding = nn.Weight(pretrained)
        return model

    one_step(make, optax.sgd(1), jaxmp.make_mesh(), {"first": [[1]], "last": [[2]]})
    assert pretrained == 1


def test_an_overridden_loss_is_the_one_that_is_trained():
    batch = {"first": [[1]], "last": [[2]]}
    assert one_step(OwnOrder(), optax.sgd(1), jaxmp.make_mesh(), batch)[1].grad_norm == 6


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (OwnOrder, {}, "OwnOrder overrides loss. .* not loss or stream"),
        (nn.StagedModel, {}, "no method 'begin'"),
        (Grows, {}, r"block 0 turns float32\[1, 1\] into float32\[1, 2\]"),
        (SendsIds, {}, "only floating-point"),
        (NoSum, {}, "must be one number"),
        (Split, {}, "differs among the tensor ranks"),
        (Tied, {"sequence_parallel": True}, "cannot divide a sequence of 1 among 2"),
        (Tied, {"microbatches": 0}, "microbatches must be at least 1"),
    ],
)
def test_what_a_pipeline_cannot_run_is_named(model, options, message):
    batch, mesh = {"first": [[1]], "last": [[2]]}, jaxmp.make_mesh(1, 2, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        one_step(model, optax.sgd(1), mesh, batch, **options)
