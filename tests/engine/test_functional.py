"""Linen modules and plain loss functions, against `jax.value_and_grad` and Optax on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmp
from helpers import assert_close, assert_same_bits, via_updates

GENERATOR = np.random.default_rng(0)
BATCH = {
    "x": GENERATOR.normal(size=(8, 3, 4)).astype("f4"),
    "mask": np.float32(GENERATOR.random((8, 3)) > 0.4),
}
ADAM = {"learning_rate": 0.1, "eps": 1e-3, "weight_decay": 0.1}


def plain_steps(loss, params, tx, steps=2):
    state, losses = tx.init(params), []
    gradient, update = jax.jit(jax.value_and_grad(loss)), jax.jit(via_updates(tx))
    for _ in range(steps):
        value, grads = gradient(params, BATCH)
        params, state = update(grads, state, params)
        losses.append(value)
    return np.array(losses), params


def our_steps(step, state, steps=2):
    losses = []
    for _ in range(steps):
        state, metrics = step(state, BATCH)
        losses.append(metrics.loss)
    return np.array(losses), state


def mlp_loss(params, batch):
    x = batch["x"]
    for weight, bias in params:
        x = jnp.tanh(x @ weight + bias)
    return jnp.square(x - 0.5).mean()


def mlp_params():
    keys = jax.random.split(jax.random.key(0), 2)
    return [(jax.random.normal(key, (4, 4)), jnp.zeros(4)) for key in keys]


@pytest.mark.parametrize(("zero_stage", "data"), [(1, 2), (2, 4), (3, 4)])
def test_a_loss_function_follows_optax_and_keeps_its_tree(zero_stage, data, tmp_path):
    params, mask = mlp_params(), [(True, False)] * 2
    tx = jaxmp.adamw(**ADAM, mask=mask, shard_axis="data", loss_scale="dynamic")
    options = {"microbatches": 2, "zero_stage": zero_stage}
    step = jaxmp.make_train_step(mlp_loss, tx, jaxmp.make_mesh(data), params=params, **options)
    first, state = our_steps(step, step.init(), 1)
    assert jax.tree.structure(state.params) == jax.tree.structure(params)
    assert state.params[0][0].is_fully_replicated == (zero_stage < 3)
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state)
    step = jaxmp.make_train_step(mlp_loss, tx, jaxmp.make_mesh(), params=mlp_params)
    second, state = our_steps(step, jaxmp.Checkpoints(tmp_path, step).restore(), 1)
    expected = plain_steps(mlp_loss, params, optax.adamw(**ADAM, mask=mask))
    assert_close((np.hstack([first, second]), step.model(state)), expected, 1e-5)
    assert_close(step.evaluate(state, BATCH), (8 * mlp_loss(expected[1], BATCH), 8), 1e-5)


def test_a_function_of_one_array_gets_a_key_and_other_initial_values():
    def loss(weight, batch, key):
        kept = 1 if key is None else jax.random.bernoulli(key, 0.5, batch["x"].shape)
        return (weight * kept).sum() / (1 if key is None else len(kept))

    found = []
    for data in (1, 4):
        abstract = jax.ShapeDtypeStruct((3, 4), "f4")
        step = jaxmp.make_train_step(loss, optax.sgd(1), jaxmp.make_mesh(data), params=abstract)
        state = step.init(np.ones((3, 4), "f4"))
        assert step.evaluate(state, BATCH) == (8 * 12, 8)
        found.append(step(state, BATCH)[0].params)
    assert_same_bits(*found)
    assert len(np.unique(found[0])) > 2


def test_a_keyword_that_the_user_bound_keeps_its_value():
    def loss(weight, batch, train, deterministic):
        return weight * (1 + 10 * train + 100 * deterministic)

    bound = jax.jit(functools.partial(loss, train=False))
    step = jaxmp.make_train_step(bound, optax.sgd(0), jaxmp.make_mesh(), params=1.0)
    state, metrics = step(step.init(), BATCH)
    assert (metrics.loss, step.evaluate(state, BATCH)[0]) == (1, 8 * 101)


def test_a_function_may_merge_the_parameters_of_an_nnx_model():
    graph, params = nnx.split(nnx.Linear(4, 2, rngs=nnx.Rngs(0)))

    def loss(params, batch):
        return jnp.square(nnx.merge(graph, params)(batch["x"]) - 1).mean()

    tx = optax.sgd(0.1)
    step = jaxmp.make_train_step(loss, tx, jaxmp.make_mesh(2), params=params, zero_stage=3)
    losses, state = our_steps(step, step.init())
    assert jax.tree.structure(step.model(state)) == jax.tree.structure(params)
    assert_close((losses, step.model(state)), plain_steps(loss, params, tx), 1e-5)


def test_an_fp16_function_with_an_integer_table_skips_its_overflow():
    def loss(params, batch):
        return (params["weight"][params["order"]] * batch.astype("f2")).astype("f4").mean()

    params = {"weight": np.ones(2, "f2"), "order": np.array([1, 1]), "bias": None}
    tx = jaxmp.with_master_weights(optax.sgd(0.5), loss_scale=1024.0)
    step = jaxmp.make_train_step(loss, tx, jaxmp.make_mesh(2), params=params)
    state, metrics = step(step.init(), np.full((2, 2), 1000.0))
    assert metrics.skipped
    trained = step.model(step(state, np.ones((2, 2)))[0])
    assert jax.tree.map(lambda x: x.tolist(), trained) == {
        "weight": [1, 0.5],
        "order": [1, 1],
        "bias": None,
    }


class Net(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, x, train=False):
        boxed = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
        x = (
            linen.Dense(4, kernel_init=boxed)(x)
            * self.variable("tables", "cos", jnp.cos, 1.0).value
        )
        options = {"dropout_rate": self.rate, "broadcast_dropout": False, "use_bias": False}
        x = linen.MultiHeadDotProductAttention(2, deterministic=False, **options)(x)
        x = linen.Dropout(self.rate, deterministic=False)(x)
        return linen.Dropout(self.rate)(x, not train)

    def loss(self, batch, train=False):
        return (jnp.square(self(batch["x"], train) - 1).sum(-1) * batch["mask"]).sum()

    def count(self, batch):
        return batch["mask"].sum()


def net_variables():
    return Net().init(jax.random.key(0), BATCH["x"])


def test_a_linen_module_with_boxes_and_a_table_follows_optax(tmp_path):
    variables = jax.jit(net_variables)()

    def loss(params, batch):
        return Net().apply(variables | params, batch, method="loss") / batch["mask"].sum()

    tx = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(**ADAM))
    options = {"params": net_variables, "microbatches": 2, "zero_stage": 3}
    step = jaxmp.make_train_step(Net(), tx, jaxmp.make_mesh(2), **options)
    losses, state = our_steps(step, step.init())
    expected = plain_steps(loss, {"params": variables["params"]}, tx)
    assert_close((losses, state.params), expected, 1e-4)
    assert jax.tree.structure(state.params) == jax.tree.structure(expected[1])
    assert jax.tree.structure(step.model(state)) == jax.tree.structure(variables)
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state)
        assert_same_bits(checkpoints.restore(), state)


def test_linens_dropout_follows_the_step_on_any_mesh_and_is_off_in_evaluation():
    variables, found = jax.jit(net_variables)(), []
    for data in (1, 4):
        step = jaxmp.make_train_step(
            Net(0.3), optax.sgd(0), jaxmp.make_mesh(data), params=variables
        )
        losses, state = our_steps(step, step.init())
        found.append(losses)
    assert_close(*found, 1e-5)
    assert abs(losses[0] - losses[1]) > 0.01
    without = jax.jit(lambda x: Net().apply(x, BATCH, method="loss"))(variables)
    assert_close(step.evaluate(state, BATCH), (without, BATCH["mask"].sum()), 1e-5)


class Normed(linen.Module):
    @linen.compact
    def __call__(self, batch):
        return linen.BatchNorm(use_running_average=False)(batch["x"]).mean()


def normed():
    return Normed().init(jax.random.key(0), BATCH)


def dense():
    return linen.Dense(2).init(jax.random.key(0), BATCH["x"])


class Complex(nnx.Module):
    def __init__(self):
        self.z = nnx.Param(jnp.complex64(1j))

    def loss(self, batch):
        return self.z[...].imag


class Logits(linen.Module):
    @linen.compact
    def __call__(self, batch):
        return batch["x"] * self.param("by", linen.initializers.ones, ())


@pytest.mark.parametrize(
    ("model", "params", "sizes", "message"),
    [
        (Net(), None, (), "not the Linen module Net.*params="),
        (Net, None, (), r"an instance of the Linen module, Net\(...\)"),
        (Net, net_variables, (), "an instance of the Linen module"),
        (lambda: Net(), None, (), "returns a Net.*params="),
        (mlp_loss, None, (), "a function that takes arguments.*params="),
        ("gpt", None, (), "not a str"),
        (nnx.Module(), {}, (), "leave params= out"),
        (mlp_loss, mlp_params, (1, 2), "data axis only"),
        (Net(), net_variables, (1, 1, 2), "data axis only"),
        (Net(), Net().init, (), "function of no arguments"),
        (Net(), [1.0], (), "what its init returns"),
        (Net(), lambda: net_variables()["params"], (), "Give all that its init returns"),
        (Normed(), normed, (), "writes to a Linen collection.*use_running_average=True"),
        (linen.Dense(2), dense, (), r"Give Dense a method loss\(batch\)"),
        (Logits(), {"by": 1.0}, (), r"Give Logits a method loss\(batch\)"),
        (Net().apply, net_variables, (), "the Linen module itself, not its apply"),
        (mlp_loss, lambda: nnx.state(nnx.Rngs(0)), (), "is a RngCount.*Give an NNX model"),
        (mlp_loss, {"w": 1.0, "z": np.complex64(1j)}, (), "'z' is complex.*two parameters"),
        (Complex, None, (), "'z' is complex"),
        (lambda w, batch: jax.lax.pmean(w, "batch"), 1.0, (), "remove a pmean"),
        (mlp_loss, {"name": "mlp"}, (), "is a str"),
        (mlp_loss, {"ids": np.arange(2)}, (), "nothing to train"),
        (lambda w, batch, key: jax.random.poisson(key, w), 1.0, (), "jax.vmap the sampler"),
        (lambda: nnx.Param(jnp.ones(2), out_sharding=("model",)), None, (), "Remove that sharding"),
        (lambda params, x, y: 0, mlp_params, (), "Put all inputs in the batch"),
        (lambda params, batch: (mlp_loss(params, batch), {}), mlp_params, (), "one number"),
    ],
)
def test_what_is_refused_names_the_way_out(model, params, sizes, message):
    mesh = jaxmp.make_mesh(*sizes)
    with pytest.raises((TypeError, ValueError), match=message):
        jaxmp.make_train_step(model, optax.sgd(1), mesh, params=params).trace(BATCH)


@pytest.mark.parametrize("devices", [None, 2])
@pytest.mark.parametrize(
    "annotate",
    [jax.lax.with_sharding_constraint, lambda x, to: jnp.dot(x, jnp.eye(4), out_sharding=to)],
)
def test_a_sharding_annotation_is_explained(annotate, devices):
    to = P("data")
    if devices:
        to = NamedSharding(jax.make_mesh((devices,), ("data",), (AxisType.Explicit,)), to)

    def loss(weight, batch):
        return annotate(weight * batch["x"], to).mean()

    step = jaxmp.make_train_step(loss, optax.sgd(1), jaxmp.make_mesh(2), params=1.0)
    with pytest.raises(ValueError, match="Remove the annotation"):
        step.trace(BATCH)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (np.float32(1), "Repeat a number for each sample"),
        (["text"] * 8, r"batch\['extra'\]\[0\] holds strings"),
        (np.array(["text"] * 8), r"batch\['extra'\] holds strings"),
    ],
)
def test_what_cannot_be_in_a_batch_is_named(extra, message):
    step = jaxmp.make_train_step(mlp_loss, optax.sgd(1), jaxmp.make_mesh(), params=mlp_params)
    with pytest.raises(ValueError, match=message):
        step.trace(BATCH | {"extra": extra})


def test_a_closure_over_an_array_on_the_mesh_is_explained():
    with jax.set_mesh(mesh := jaxmp.make_mesh(2)):
        table = jnp.ones(2)
    step = jaxmp.make_train_step(lambda w, _: (w * table).sum(), optax.sgd(1), mesh, params=1.0)
    with pytest.raises(ValueError, match="Make it a NumPy array"):
        step.trace(BATCH)


def test_a_constraint_on_an_auto_mesh_of_the_users_own_is_explained():
    to = NamedSharding(jax.make_mesh((2,), ("data",), (AxisType.Auto,)), P("data"))

    def loss(weight, batch):
        return jax.lax.with_sharding_constraint(weight * batch["x"], to).mean()

    step = jaxmp.make_train_step(loss, optax.sgd(1), jaxmp.make_mesh(2), params=1.0)
    with pytest.raises(ValueError, match="Remove the annotation"):
        step(step.init(), BATCH)
