"""LoRA on users' own models, against the same models with merged kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxmp
from helpers import as_float64, assert_close, assert_same_bits, mesh_of, put
from jaxmp import nn, peft
from jaxmp.utils import trees
from tuned_models import randomize

X = np.random.default_rng(0).normal(size=(4, 3, 8)).astype("f4")
ALL = peft.LoRA(rank=2, alpha=3, targets="*")


class Own(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        shared = {"policy": jaxmp.Policy(), "rngs": rngs, "init_std": 0.3}
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, use_bias=False, rngs=rngs)
        self.adapter = nn.Linear(8, 4, split="column", **shared)  # A name that jaxmp uses too.
        self.down = nn.Linear(4, 8, split="row", **shared)
        self.head = nnx.Sequential(nnx.Linear(8, 2, rngs=rngs), jnp.tanh)
        self.gains = nnx.data({"x": nnx.LoRAParam(jnp.full(8, 0.5, "f4"), note="kept")})

    def __call__(self, x):
        x = self.attention(x * self.gains["x"][...])
        return self.head(self.down(jnp.tanh(self.adapter(x))))

    def loss(self, batch, keys=None):
        return jnp.square(self(batch) - 1).sum() / 4

    def count(self, batch):
        return len(batch) / 4


def arrays(model, kind):
    return trees.by_path(nnx.state(model, kind))


def outputs(model):
    return jax.jit(lambda model: model(X))(model)


def test_it_starts_as_the_base_and_merges_into_plain_layers():
    model, plain = peft.apply(Own(), ALL), Own()
    assert_same_bits(outputs(model), outputs(plain))
    assert arrays(model, peft.Frozen).keys() == arrays(plain, nnx.Param).keys()
    assert len(arrays(model, nnx.Param)) == 2 * 7
    tuned, out = outputs(randomize(model)), model.attention.out
    kernel, a, b = as_float64([x[...] for x in (out.kernel, *jax.tree.leaves(out.dot_general))])
    peft.merge(model)
    assert_close(model.attention.out.kernel[...], kernel + 1.5 * a @ b, 1e-6)
    assert_close(outputs(model), tuned, 1e-5)
    assert np.abs(tuned - outputs(plain)).max() > 0.1
    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(nnx.state(plain))
    assert nnx.graphdef(model.attention) == nnx.graphdef(plain.attention)


@pytest.mark.parametrize(
    ("targets", "count"),
    [(peft.LoRA().targets, 4), ("head.layers.0", 1), (("attention.*e*", "down"), 4)],
)
def test_targets_choose_layers(targets, count):
    model = nnx.eval_shape(lambda: peft.apply(Own(), peft.LoRA(targets=targets)))
    assert len(arrays(model, nnx.Param)) == 2 * count


def test_every_loop_trains_the_adapters_alone_and_a_checkpoint_restores_them(tmp_path):
    def make():
        return randomize(peft.apply(Own(), ALL))

    model, base = make(), arrays(Own(), nnx.Param)
    _, grads = jax.jit(jaxmp.value_and_grad(Own.loss, microbatches=2, average=False))(model, X)
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(Own.loss)(m, X)))(model, optimizer)
    expected, before = arrays(model, nnx.Param), arrays(make(), nnx.Param)
    assert_same_bits(arrays(model, peft.Frozen), base)
    assert_close(trees.by_path(grads), {p: x - expected[p] for p, x in before.items()}, 1e-4)

    step = jaxmp.make_train_step(make, optax.sgd(1.0), jaxmp.make_mesh(2, 2))
    state, _ = step(step.init(), X)
    assert_close(trees.by_path(state.params), expected, 1e-5)
    assert_same_bits(trees.by_path(state.frozen), base)
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state)
        assert_same_bits(checkpoints.restore(), state)
        with pytest.raises(ValueError, match="another base"):
            checkpoints.restore(base=Own(seed=1))
    merged = peft.merge(step.model(state))
    assert_close(outputs(jax.device_get(merged)), outputs(model), 1e-5)


class Scanned(nnx.Module):
    def __init__(self):
        def layer(key):
            return nnx.LinearGeneral(8, 8, batch_axis={0: 4}, rngs=nnx.Rngs(key))

        self.layers = nnx.vmap(layer)(jax.random.split(jax.random.key(0), 2))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)


def test_stacked_layers_each_get_an_adapter_with_dropout():
    model = randomize(peft.apply(Scanned(), peft.LoRA(2, dropout=0.5, targets="layers")))
    assert model.layers.dot_general.lora_a.shape == (2, 4, 8, 2)
    dropped = outputs(model)
    model.eval()
    whole = outputs(model)
    assert np.abs(dropped - whole).max() > 0.1
    assert_close(outputs(peft.merge(model)), whole, 1e-5)


def test_a_sharded_bf16_layer_keeps_its_dtype_and_sharding():
    mesh = mesh_of(data=2, model=2)
    with jax.set_mesh(mesh):
        sharded = {"out_sharding": ("model", None)}
        layer = nnx.Linear(8, 4, rngs=nnx.Rngs(0), kernel_metadata=sharded)
        randomize(peft.apply(jaxmp.Policy.from_name("bf16-O2").apply(layer), ALL))
        x = put(X, mesh, P("data", None, "model"))
        y = layer(x, out_sharding=P("data"))
        assert {x.dtype for x in (y, *jax.tree.leaves(layer))} == {np.dtype(jnp.bfloat16)}
        assert_close(peft.merge(layer)(x, out_sharding=P("data")), y, 2e-2)
    assert layer.kernel.sharding.spec == P("model", None)


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.table = nnx.Embed(8, 8, rngs=rngs)
        self.first, self.second = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.first.kernel = self.second.kernel = self.table.embedding

    def __call__(self, x):
        return self.table.attend(self.second(self.first(x)))


@pytest.mark.parametrize("targets", ["first", "*"])
def test_merging_unties_the_adapted_layers_and_keeps_the_function(targets):
    model = randomize(peft.apply(Tied(), peft.LoRA(2, targets=targets)))
    tuned = model(X)
    with pytest.warns(UserWarning, match="has untied"):
        peft.merge(model)
    assert_close(model(X), tuned, 1e-5)
    assert np.abs(tuned - Tied()(X)).max() > 0.1
    assert (model.second.kernel is model.table.embedding) == (targets == "first")


class Direct(nnx.Linear):
    def __call__(self, x):
        return x @ self.kernel[...]


def with_direct(model):
    model.extra = nnx.LoRALinear(2, 2, lora_rank=1, rngs=nnx.Rngs(0))  # It calls its base class.
    model.last = Direct(2, 2, rngs=nnx.Rngs(0))


class Halved(nnx.Param):
    def get_value(self, **options):
        return super().get_value(**options) / 2


@pytest.mark.parametrize(
    ("change", "method", "message"),
    [
        (None, peft.LoRA(targets="fc"), "'fc', which names no layer.*adapter, key, attention"),
        (None, "ia3", "peft.IA3 needs the layout of a .* Use peft.LoRA"),
        (None, "adapter", "peft.Adapters needs the layout"),
        (None, "ptuning", "peft.PTuning needs the layout"),
        (lambda m: setattr(m, "methods", ["mine"]), ALL, "Rename that attribute"),
        (lambda m: setattr(m, "half", Halved(jnp.ones(1))), ALL, "own get_value"),
        (lambda m: setattr(m.attention.key, "dot_general_cls", dict), ALL, "attention.key"),
        (with_direct, ALL, r"adapt last, because Direct\.__call__ reads"),
        (lambda m: peft.apply(m.head, ALL), ALL, "'head' already has lora"),
    ],
)
def test_what_is_refused_leaves_the_model_as_it_was(change, method, message):
    model = Own()
    if change:
        change(model)
    before = nnx.graphdef(model)
    with pytest.raises((TypeError, ValueError), match=message):
        peft.apply(model, method)
    assert nnx.graphdef(model) == before


def test_models_without_linear_layers_are_refused():
    with pytest.raises(ValueError, match="this LayerNorm has none"):
        peft.apply(nnx.LayerNorm(2, rngs=nnx.Rngs(0)), ALL)
    with pytest.raises(TypeError, match=r"takes an nnx\.Module, not a dict"):
        peft.apply({}, ALL)
